//! Which NICs are nearest to a piece of memory, from the PCI tree and the NUMA nodes in sysfs.

use std::{
    fs,
    path::{Path, PathBuf},
};

/// A set of rails, by index.
pub type RailSet = u64;

/// Where a NIC or some memory sits in the machine.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Place {
    /// The way down from the root complex, as in `pci0000:16/0000:16:01.0/0000:17:00.0`. Empty for host memory.
    pci: PathBuf,
    pub numa_node: Option<u32>,
}

impl Place {
    pub fn of_host_memory(numa_node: Option<u32>) -> Self {
        Self {
            pci: PathBuf::new(),
            numa_node,
        }
    }

    pub fn of_nic(sysfs: &Path, name: &str) -> Self {
        Self::of_link(&sysfs.join("class/infiniband").join(name).join("device"))
    }

    pub fn of_gpu(sysfs: &Path, pci_address: &str) -> Self {
        Self::of_link(&sysfs.join("bus/pci/devices").join(pci_address))
    }

    fn of_link(link: &Path) -> Self {
        let Ok(folder) = fs::canonicalize(link) else {
            return Self::default();
        };
        let is_root_complex = |name: &str| name.starts_with("pci") && name.contains(':');
        let pci = folder
            .iter()
            .skip_while(|part| !part.to_str().is_some_and(is_root_complex))
            .collect();
        // The file holds -1 where the firmware doesn't say.
        let numa_node = fs::read_to_string(folder.join("numa_node"))
            .ok()
            .and_then(|text| text.trim().parse().ok());
        Self { pci, numa_node }
    }

    /// Greater is nearer: the bridges above both count first, then a shared NUMA node.
    fn nearness(&self, other: &Self) -> (usize, bool) {
        let bridges = self
            .pci
            .iter()
            .zip(&other.pci)
            .take_while(|(ours, theirs)| ours == theirs)
            .count();
        (
            bridges,
            self.numa_node.is_some() && self.numa_node == other.numa_node,
        )
    }

    /// Those of `nics` that are nearest. Where nothing is known, that is all of them.
    pub fn nearest<'a>(&self, nics: impl Iterator<Item = &'a Place> + Clone) -> RailSet {
        let best = nics.clone().map(|nic| self.nearness(nic)).max();
        nics.enumerate()
            .filter(|(_, nic)| Some(self.nearness(nic)) == best)
            .map(|(rail, _)| 1 << rail)
            .sum()
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;

    use super::*;

    /// A sysfs with two sockets, eight GPUs and eight NICs, `per_switch` of each behind a PCIe switch.
    /// With `flat`, as in many virtual machines, all hang from their socket's root complex.
    struct Host(tempfile::TempDir);

    impl Host {
        fn new(per_switch: usize, flat: bool) -> Self {
            let host = Self(tempfile::tempdir().unwrap());
            let sysfs = host.0.path();
            fs::create_dir_all(sysfs.join("bus/pci/devices")).unwrap();
            for index in 0..8 {
                let (node, switch) = (index / 4, index / per_switch);
                let root = sysfs.join(format!("devices/pci0000:{node}0"));
                let add = |port: usize, address: String| {
                    let bridges = format!(
                        "0000:{node}0:0{switch}.0/0000:1{switch}:00.0/0000:2{switch}:{port:02x}.0"
                    );
                    let folder = if flat {
                        root.join(address)
                    } else {
                        root.join(bridges).join(address)
                    };
                    fs::create_dir_all(&folder).unwrap();
                    fs::write(folder.join("numa_node"), format!("{node}\n")).unwrap();
                    symlink(
                        &folder,
                        sysfs
                            .join("bus/pci/devices")
                            .join(folder.file_name().unwrap()),
                    )
                    .unwrap();
                    folder
                };
                add(index, format!("0000:a{index}:00.0"));
                let class = sysfs.join(format!("class/infiniband/mlx5_{index}"));
                fs::create_dir_all(&class).unwrap();
                symlink(
                    add(8 + index, format!("0000:b{index}:00.0")),
                    class.join("device"),
                )
                .unwrap();
            }
            host
        }

        fn nearest(&self, memory: Place) -> RailSet {
            let nics: Vec<_> = (0..8)
                .map(|nic| Place::of_nic(self.0.path(), &format!("mlx5_{nic}")))
                .collect();
            memory.nearest(nics.iter())
        }

        fn nearest_to_gpu(&self, gpu: usize) -> RailSet {
            self.nearest(Place::of_gpu(self.0.path(), &format!("0000:a{gpu}:00.0")))
        }
    }

    #[test]
    fn a_gpu_takes_the_nics_on_its_switch_or_else_on_its_socket() {
        let (singles, twins, flat) = (Host::new(1, false), Host::new(2, false), Host::new(1, true));
        for gpu in 0..8 {
            assert_eq!(singles.nearest_to_gpu(gpu), 1 << gpu);
            assert_eq!(twins.nearest_to_gpu(gpu), 0b11 << (gpu / 2 * 2));
            assert_eq!(flat.nearest_to_gpu(gpu), 0b1111 << (gpu / 4 * 4));
        }
    }

    #[test]
    fn host_memory_takes_the_nics_of_its_node() {
        let host = Host::new(1, false);
        assert_eq!(host.nearest(Place::of_host_memory(Some(0))), 0x0f);
        assert_eq!(host.nearest(Place::of_host_memory(Some(1))), 0xf0);
    }

    #[test]
    fn memory_in_an_unknown_place_takes_every_nic() {
        let host = Host::new(1, false);
        assert_eq!(host.nearest(Place::of_host_memory(None)), 0xff);
        assert_eq!(host.nearest(Place::of_host_memory(Some(2))), 0xff);
        assert_eq!(
            host.nearest(Place::of_gpu(host.0.path(), "0000:ff:00.0")),
            0xff
        );
    }
}
