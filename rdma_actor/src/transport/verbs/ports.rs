//! The RDMA ports of this host, and the rules that choose among them and among their GIDs.
//!
//! A GID is a port's global address. A RoCE port has one for each IP address of its interface and
//! each version of RoCE, and a connection must name the one that it uses.

use std::{
    fmt, io,
    net::{IpAddr, Ipv6Addr},
};

use serde::{Deserialize, Serialize};

use super::sys::{
    Device,
    abi::{self, GidEntry},
};

/// One port of an RDMA device.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct DevicePort {
    /// The device's name, such as `mlx5_0`.
    pub device: String,
    /// The port's number on the device, from 1.
    pub port: u8,
    /// Whether the link is up and configured.
    pub active: bool,
    /// The InfiniBand LID. RoCE ports have none.
    pub lid: Option<u16>,
    /// The largest packet payload, in bytes.
    pub mtu: u32,
    /// The entries in use in the port's GID table.
    pub gids: Vec<Gid>,
}

/// An address of a [`DevicePort`].
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Gid {
    /// Its place in the port's table, which `ACTIX_RDMA_GID_INDEX` names.
    pub index: u8,
    /// The address, as IPv4 where it stands for one.
    pub address: IpAddr,
    /// The protocol that it speaks.
    pub kind: GidKind,
}

/// The protocol of a [`Gid`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum GidKind {
    /// Native InfiniBand.
    InfiniBand,
    /// RoCE in Ethernet frames, which routers don't pass.
    RoceV1,
    /// RoCE in UDP.
    RoceV2,
}

impl Gid {
    fn from_entry(entry: GidEntry) -> Self {
        let kind = match entry.gid_type {
            abi::GID_TYPE_ROCE_V1 => GidKind::RoceV1,
            abi::GID_TYPE_ROCE_V2 => GidKind::RoceV2,
            _ => GidKind::InfiniBand,
        };

        Self {
            index: entry.gid_index as u8,
            address: Ipv6Addr::from(entry.gid).to_canonical(),
            kind,
        }
    }

    /// The GID as packets carry it.
    pub(super) fn octets(&self) -> [u8; 16] {
        match self.address {
            IpAddr::V4(address) => address.to_ipv6_mapped().octets(),
            IpAddr::V6(address) => address.octets(),
        }
    }

    pub(super) fn is_link_local(&self) -> bool {
        match self.address {
            IpAddr::V4(address) => address.is_link_local(),
            IpAddr::V6(address) => address.is_unicast_link_local(),
        }
    }
}

impl fmt::Display for Gid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let kind = match self.kind {
            GidKind::InfiniBand => "InfiniBand",
            GidKind::RoceV1 => "RoCE v1",
            GidKind::RoceV2 => "RoCE v2",
        };
        write!(f, "{} ({kind}, {})", self.index, self.address)
    }
}

impl fmt::Display for DevicePort {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.device, self.port)
    }
}

impl DevicePort {
    pub(super) fn all_of(device: &Device) -> io::Result<Vec<Self>> {
        (1..=device.attributes()?.phys_port_cnt)
            .map(|port| Self::query(device, port))
            .collect()
    }

    pub(super) fn query(device: &Device, port: u8) -> io::Result<Self> {
        let attributes = device.port(port)?;
        let gids = device.gids(port, attributes.gid_tbl_len);

        Ok(Self {
            device: device.name().to_owned(),
            port,
            active: attributes.state == abi::PORT_ACTIVE,
            lid: (attributes.link_layer != abi::LINK_LAYER_ETHERNET).then_some(attributes.lid),
            mtu: 128 << attributes.active_mtu.clamp(abi::MTU_256, abi::MTU_4096),
            gids: gids.into_iter().map(Gid::from_entry).collect(),
        })
    }

    /// The GID used unless one is named: RoCE v2 before v1, routable before link-local, IPv4 before
    /// IPv6.
    pub fn default_gid(&self) -> Option<Gid> {
        let rank = |gid: &Gid| {
            (
                gid.kind == GidKind::RoceV1,
                gid.is_link_local(),
                gid.address.is_ipv6(),
                gid.index,
            )
        };
        self.gids.iter().copied().min_by_key(rank)
    }

    /// The GID to use, if the port can carry traffic now.
    pub(super) fn usable_gid(&self, index: Option<u8>) -> Option<Gid> {
        if !self.active {
            return None;
        }

        match index {
            // InfiniBand goes by LID, whatever `index` says.
            Some(index) if self.lid.is_none() => {
                self.gids.iter().copied().find(|gid| gid.index == index)
            }
            _ => self.default_gid(),
        }
    }

    /// Whether `name` is that of the port or of its device, apart from case and spaces.
    fn is_called(&self, name: &str) -> bool {
        let name = name.replace(char::is_whitespace, "");
        name.eq_ignore_ascii_case(&self.device) || name.eq_ignore_ascii_case(&self.to_string())
    }
}

/// A setting that names what this host lacks.
#[derive(Debug, PartialEq)]
pub struct BadSetting {
    pub name: &'static str,
    pub value: String,
    /// The good values.
    pub expected: String,
}

/// The ports that `names` allow, which is all if there are no names. Ports that are down are kept,
/// since they may come up.
pub fn choose(
    ports: &[DevicePort],
    names: &[String],
    gid_index: Option<u8>,
) -> Result<Vec<DevicePort>, BadSetting> {
    for name in names {
        check_name(ports, name)?;
    }

    let mut chosen = ports.to_vec();
    let were_named = !names.is_empty();
    if were_named {
        chosen.retain(|port| names.iter().any(|name| port.is_called(name)));
    }

    if let Some(index) = gid_index {
        check_gid_index(&chosen, index, were_named)?;
    }
    Ok(chosen)
}

fn check_name(ports: &[DevicePort], name: &str) -> Result<(), BadSetting> {
    if ports.iter().any(|port| port.is_called(name)) {
        return Ok(());
    }

    let expected = match ports {
        [] => "nothing, since this host has no RDMA device".to_owned(),
        _ => format!("a list of devices or ports among {}", joined(ports, ", ")),
    };
    Err(BadSetting {
        name: "ACTIX_RDMA_DEVICES",
        value: name.to_owned(),
        expected,
    })
}

/// Checks that the active ports have a GID at `index`.
fn check_gid_index(ports: &[DevicePort], index: u8, were_named: bool) -> Result<(), BadSetting> {
    let (having, lacking): (Vec<_>, Vec<_>) = ports
        .iter()
        .filter(|port| port.active)
        .partition(|port| port.usable_gid(Some(index)).is_some());

    // A port that nobody named may lack the index: a host's management NIC often does.
    let may_leave_out = !were_named && !having.is_empty();
    if lacking.is_empty() || may_leave_out {
        return Ok(());
    }

    let tables = lacking
        .iter()
        .map(|port| format!("{port} has {}", joined(&port.gids, ", ")));
    Err(BadSetting {
        name: "ACTIX_RDMA_GID_INDEX",
        value: index.to_string(),
        expected: format!("an index in use: {}", joined(tables, "; ")),
    })
}

/// The items' text, with `separator` between.
pub fn joined(items: impl IntoIterator<Item: ToString>, separator: &str) -> String {
    let texts: Vec<_> = items.into_iter().map(|item| item.to_string()).collect();
    texts.join(separator)
}

#[cfg(test)]
mod tests {
    use super::{GidKind::*, *};

    fn gid(index: u8, kind: GidKind, address: &str) -> Gid {
        Gid {
            index,
            kind,
            address: address.parse().unwrap(),
        }
    }

    fn port(device: &str, gids: &[(GidKind, &str)]) -> DevicePort {
        let lid = (gids[0].0 == InfiniBand).then_some(7);
        let gids = gids
            .iter()
            .zip(0..)
            .map(|(&(kind, address), index)| gid(index, kind, address))
            .collect();
        DevicePort {
            device: device.into(),
            port: 1,
            active: true,
            lid,
            mtu: 4096,
            gids,
        }
    }

    fn host() -> Vec<DevicePort> {
        vec![
            port(
                "mlx5_0",
                &[
                    (RoceV1, "fe80::1"),
                    (RoceV2, "fe80::1"),
                    (RoceV1, "192.0.2.1"),
                    (RoceV2, "192.0.2.1"),
                ],
            ),
            port("mlx5_1", &[(RoceV1, "fe80::2"), (RoceV2, "fe80::2")]),
        ]
    }

    fn chosen(names: &[&str], gid_index: Option<u8>) -> Result<String, BadSetting> {
        let names: Vec<_> = names.iter().map(|name| name.to_string()).collect();
        let ports = choose(&host(), &names, gid_index)?;

        let is_usable = |port: &&DevicePort| port.usable_gid(gid_index).is_some();
        Ok(joined(ports.iter().filter(is_usable), " "))
    }

    #[test]
    fn the_default_gid_is_roce_v2_and_routable() {
        let best = |port: &DevicePort| port.default_gid().unwrap().index;
        assert_eq!(host().iter().map(best).collect::<Vec<_>>(), [3, 1]);

        let best_of = |addresses: &[&str]| {
            let gids: Vec<_> = addresses.iter().map(|&address| (RoceV2, address)).collect();
            best(&port("a", &gids))
        };
        assert_eq!(best_of(&["fe80::1", "2001:db8::1", "192.0.2.1"]), 2);
        assert_eq!(best_of(&["169.254.0.1", "2001:db8::1"]), 1);
    }

    #[test]
    fn a_port_that_is_down_is_unusable_and_infiniband_needs_no_index() {
        let mut port = port("a", &[(InfiniBand, "fe80::1")]);
        assert_eq!(port.usable_gid(Some(3)).unwrap().index, 0);

        port.active = false;
        assert_eq!(port.usable_gid(None), None);
    }

    #[test]
    fn devices_and_ports_are_named_in_any_case() {
        assert_eq!(chosen(&[], None).unwrap(), "mlx5_0:1 mlx5_1:1");
        assert_eq!(chosen(&["MLX5_1"], None).unwrap(), "mlx5_1:1");
        assert_eq!(chosen(&["mlx5_0 : 1", "mlx5_0"], None).unwrap(), "mlx5_0:1");
    }

    #[test]
    fn an_unknown_device_or_port_lists_the_known() {
        for name in ["mlx5", "mlx5_0:2"] {
            let error = chosen(&["mlx5_1", name], None).unwrap_err();
            assert_eq!((error.name, &*error.value), ("ACTIX_RDMA_DEVICES", name));
            assert!(error.expected.ends_with("mlx5_0:1, mlx5_1:1"), "{error:?}");
        }
    }

    #[test]
    fn an_unused_gid_index_lists_those_in_use() {
        let error = chosen(&[], Some(9)).unwrap_err();
        assert!(error.expected.contains("3 (RoCE v2, 192.0.2.1)"));

        assert_eq!(chosen(&[], Some(3)).unwrap(), "mlx5_0:1");
        let error = chosen(&["mlx5_0", "mlx5_1"], Some(3)).unwrap_err();
        assert_eq!(
            error.expected,
            "an index in use: mlx5_1:1 has 0 (RoCE v1, fe80::2), 1 (RoCE v2, fe80::2)"
        );
    }
}
