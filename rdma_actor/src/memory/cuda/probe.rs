//! What the driver says of itself and its devices.

#![allow(unsafe_code)]

use std::ffi::{CStr, c_char, c_int};

use cudarc::driver::sys::{CUdevice, CUdevice_attribute as Attribute};
use serde::Serialize;

use super::context::{device, device_count};
use super::driver::{Driver, Result, output};

/// The CUDA driver and the GPUs that this process sees.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct DriverInfo {
    /// The newest CUDA that the driver supports, such as `12.4`.
    pub version: String,
    /// The devices, by number.
    pub gpus: Vec<GpuInfo>,
}

/// One GPU.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct GpuInfo {
    /// The `N` of `cuda:N`.
    pub index: u32,
    /// The product's name.
    pub name: String,
    /// Its PCI address as sysfs spells it, such as `0000:3b:00.0`.
    pub pci_address: String,
    /// Its memory in bytes.
    pub memory: u64,
    /// Whether its memory can be exported to a NIC as a dmabuf.
    pub dmabuf: bool,
    /// Whether it supports GPUDirect RDMA, which peer memory needs.
    pub gpu_direct: bool,
}

/// Describes the driver and its GPUs, or says why there are none.
///
/// It starts CUDA, after which a forked child cannot use it. It creates no context, so it takes no GPU memory.
///
/// ```
/// match actix_rdma::cuda::probe() {
///     Ok(driver) => println!("CUDA {} with {} GPUs", driver.version, driver.gpus.len()),
///     Err(why) => println!("{why}"),
/// }
/// ```
pub fn probe() -> Result<DriverInfo> {
    let driver = Driver::start()?;
    // SAFETY: it writes one integer.
    let version = output(0, |version| unsafe { driver.cuDriverGetVersion(version) })?;
    let describe = |index| {
        let device = device(driver, index)?;
        Ok(GpuInfo {
            index,
            // SAFETY: it writes at most `room` bytes.
            name: text(|name, room| unsafe { driver.cuDeviceGetName(name, room, device) })?,
            pci_address: pci_address(driver, device)?,
            // SAFETY: it writes one integer.
            memory: output(0, |bytes| unsafe {
                driver.cuDeviceTotalMem_v2(bytes, device)
            })? as u64,
            dmabuf: has(
                driver,
                device,
                Attribute::CU_DEVICE_ATTRIBUTE_DMA_BUF_SUPPORTED,
            ),
            gpu_direct: has(
                driver,
                device,
                Attribute::CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_SUPPORTED,
            ),
        })
    };
    let gpus = (0..device_count(driver)?)
        .map(describe)
        .collect::<Result<_>>()?;
    Ok(DriverInfo {
        version: format!("{}.{}", version / 1000, version % 1000 / 10),
        gpus,
    })
}

/// A driver that doesn't know an attribute lacks the feature.
pub(super) fn has(driver: &Driver, device: CUdevice, attribute: Attribute) -> bool {
    // SAFETY: it writes one integer.
    output(0, |value| unsafe {
        driver.cuDeviceGetAttribute(value, attribute, device)
    })
    .is_ok_and(|value| value != 0)
}

pub(super) fn pci_address(driver: &Driver, device: CUdevice) -> Result<String> {
    // SAFETY: it writes at most `room` bytes.
    text(|id, room| unsafe { driver.cuDeviceGetPCIBusId(id, room, device) })
        .map(|id| id.to_ascii_lowercase())
}

fn text(fill: impl FnOnce(*mut c_char, c_int) -> Result) -> Result<String> {
    let mut bytes = [0_u8; 256];
    fill(bytes.as_mut_ptr().cast(), 255)?;
    Ok(CStr::from_bytes_until_nul(&bytes)
        .unwrap_or_default()
        .to_string_lossy()
        .into_owned())
}
