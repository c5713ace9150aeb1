//! The ports that this proc uses, called rails, kept up to date from their devices' events.

use std::{
    io,
    path::Path,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
};

use parking_lot::Mutex;
use tokio::{io::Interest, sync::Notify};

use super::{
    limits::{Limits, largest_region},
    pair::Address,
    ports::{BadSetting, DevicePort, choose, joined},
    registration::{Registration, Rights},
    sys::{
        Device, Domain,
        abi::{self, DeviceAttr},
        numa_node_of, open_devices,
    },
    topology::{Place, RailSet},
};
use crate::Region;

const SYSFS: &str = "/sys";

/// What libibverbs shows of this host.
#[derive(Default)]
pub struct Survey {
    pub ports: Vec<DevicePort>,
    devices: Vec<Arc<Device>>,
    /// Why the library, or a device, can't be used.
    problems: Vec<String>,
}

impl Survey {
    pub fn take() -> Self {
        let mut survey = Self::default();
        for (name, device) in open_devices()
            .map_err(|problem| survey.problems.push(problem))
            .unwrap_or_default()
        {
            match device.and_then(|device| Ok((DevicePort::all_of(&device)?, device))) {
                Ok((ports, device)) => {
                    survey.ports.extend(ports);
                    survey.devices.push(device);
                }
                Err(error) => survey
                    .problems
                    .push(format!("{name} can't be opened: {error}")),
            }
        }
        survey
    }

    /// Why none of `chosen` can be used, and the cure.
    fn absence(&self, chosen: &[DevicePort]) -> String {
        match (chosen, &self.problems[..]) {
            ([], []) => "libibverbs finds no device: load the NIC's driver, install ibverbs-providers, and pass \
                         /dev/infiniband into a container"
                .to_owned(),
            ([], problems) => problems.join("; "),
            _ => format!("no port is active ({}): bring a link up, and check the subnet manager", joined(chosen, ", ")),
        }
    }
}

pub struct Rail {
    /// As in `mlx5_0:1`.
    pub name: String,
    pub device: Arc<Device>,
    domain: Arc<Domain>,
    pub attributes: DeviceAttr,
    place: Place,
    port: u8,
    gid_index: Option<u8>,
    address: Mutex<Option<Address>>,
}

impl Rail {
    /// `None` while the port is down.
    pub fn address(&self) -> Option<Address> {
        *self.address.lock()
    }

    /// It blocks while the pages are pinned.
    pub fn register(&self, region: &Region, rights: Rights) -> io::Result<Registration> {
        Registration::new(
            &self.domain,
            largest_region(&self.attributes),
            region,
            rights,
        )
    }

    fn query_address(&self) -> Option<Address> {
        let (port, attributes) = (
            DevicePort::query(&self.device, self.port).ok()?,
            self.device.port(self.port).ok()?,
        );
        let limits = Limits::of(&self.attributes, &attributes);
        let needs_gids = attributes.flags & abi::QPF_GRH_REQUIRED != 0;
        Some(Address {
            port: self.port,
            gid: port.usable_gid(self.gid_index)?,
            lid: port.lid,
            needs_gids,
            limits,
        })
    }
}

pub struct Rails {
    pub all: Vec<Rail>,
    epoch: AtomicU64,
    /// Wakes those who wait on a rail, when the epoch moves.
    pub changed: Notify,
}

impl Rails {
    /// The rails that the settings allow, or else why verbs is absent.
    pub fn open(
        names: &[String],
        gid_index: Option<u8>,
    ) -> Result<Result<Self, String>, BadSetting> {
        let survey = Survey::take();
        let chosen = choose(&survey.ports, names, gid_index)?;
        let rails = chosen
            .iter()
            .take(RailSet::BITS as usize)
            .filter_map(|port| {
                let device = survey
                    .devices
                    .iter()
                    .find(|device| device.name() == port.device)?;
                let rail = Rail {
                    name: port.to_string(),
                    device: device.clone(),
                    domain: Domain::of(device),
                    attributes: device.attributes().ok()?,
                    place: Place::of_nic(Path::new(SYSFS), &port.device),
                    port: port.port,
                    gid_index,
                    address: Mutex::default(),
                };
                *rail.address.lock() = rail.query_address();
                Some(rail)
            });
        let rails = Self {
            all: rails.collect(),
            epoch: AtomicU64::new(1),
            changed: Notify::new(),
        };
        let any_up = rails.all.iter().any(|rail| rail.address().is_some());
        Ok(if any_up {
            Ok(rails)
        } else {
            Err(survey.absence(&chosen))
        })
    }

    /// Grows whenever a rail goes down, comes up or changes its address. Pairs don't survive that.
    pub fn epoch(&self) -> u64 {
        self.epoch.load(Ordering::Acquire)
    }

    pub fn addresses(&self) -> Vec<Option<Address>> {
        self.all.iter().map(Rail::address).collect()
    }

    pub fn nearest(&self, memory: &Region) -> RailSet {
        let places = self.all.iter().map(|rail| &rail.place);
        if places.clone().all(|place| *place == self.all[0].place) {
            return RailSet::MAX;
        }
        let place = match memory.device() {
            Some(gpu) => gpu
                .pci_address()
                .map(|address| Place::of_gpu(Path::new(SYSFS), &address))
                .unwrap_or_default(),
            None => Place::of_host_memory(numa_node_of(memory.as_ptr().addr())),
        };
        place.nearest(places)
    }

    /// Each device once.
    pub fn devices(&self) -> impl Iterator<Item = &Arc<Device>> {
        self.all
            .chunk_by(|a, b| Arc::ptr_eq(&a.device, &b.device))
            .map(|ports| &ports[0].device)
    }

    /// Follows a device's events until the device is removed.
    pub async fn watch(self: Arc<Self>, device: Arc<Device>) -> io::Result<()> {
        let events = device.clone().events()?;
        loop {
            let event = events
                .async_io(Interest::READABLE, |device| device.next_event())
                .await;
            tracing::debug!(device = device.name(), ?event, "verbs event");
            match event {
                Ok(abi::EVENT_PORT_ACTIVE | abi::EVENT_GID_CHANGE | abi::EVENT_LID_CHANGE) => {
                    self.refresh(&device, false, Rail::query_address)
                }
                Ok(abi::EVENT_PORT_ERR) => self.refresh(&device, true, Rail::query_address),
                // A dead device completes nothing, and may go on showing its ports as active.
                Ok(abi::EVENT_DEVICE_FATAL) | Err(_) => self.refresh(&device, true, |_| None),
                // A pair's failure reaches its requester as a completion, and the requester replaces both ends.
                Ok(_) => {}
            }
            event?;
        }
    }

    /// `broke` is for a link that may be up again by now, but took its pairs with it.
    fn refresh(&self, device: &Arc<Device>, broke: bool, address: fn(&Rail) -> Option<Address>) {
        let mut changed = broke;
        for rail in self
            .all
            .iter()
            .filter(|rail| Arc::ptr_eq(&rail.device, device))
        {
            let now = address(rail);
            let before = std::mem::replace(&mut *rail.address.lock(), now);
            match (before, now) {
                (Some(_), None) => tracing::warn!(port = rail.name, "an RDMA port is down"),
                (None, Some(_)) => tracing::info!(port = rail.name, "an RDMA port is up"),
                _ => {}
            }
            changed |= before != now;
        }
        if changed {
            self.epoch.fetch_add(1, Ordering::Release);
            self.changed.notify_waiters();
        }
    }
}
