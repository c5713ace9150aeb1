//! Entry points that allocate and free memory, and that tell what a pointer is.

use std::ffi::c_void;

use crate::driver::{
    abi::{Code, Out, Result, require},
    device,
    memory::{Block, Kind},
};

/// The values of `CUpointer_attribute` in use.
const CONTEXT: u32 = 1;
const MEMORY_TYPE: u32 = 2;
const SYNC_MEMOPS: u32 = 6;
const IS_MANAGED: u32 = 8;
const DEVICE_ORDINAL: u32 = 9;
const IS_LEGACY_IPC_CAPABLE: u32 = 10;
const RANGE_START: u32 = 11;
const RANGE_SIZE: u32 = 12;

/// The values of `CUmemorytype` in use.
const HOST_MEMORY: u32 = 1;
const DEVICE_MEMORY: u32 = 2;

/// `CU_DEVICE_INVALID`.
const NO_DEVICE: i32 = -2;

// Allocating and freeing.
entry_points! {
    fn cuMemAlloc_v2(driver, address: Out<usize>, len: usize) needs Context, NoCapture => {
        address.set(driver.memory.allocate(len, Kind::Device)?)?;
    }

    fn cuMemAllocAsync(driver, address: Out<usize>, len: usize, _stream: usize) needs Context => {
        if len == 0 {
            return address.set(0);
        }
        address.set(driver.memory.allocate(len, Kind::Pooled)?)?;
    }

    fn cuMemAllocManaged(driver, address: Out<usize>, len: usize, _flags: u32)
    needs Context, NoCapture => {
        address.set(driver.memory.allocate(len, Kind::Managed)?)?;
    }

    fn cuMemHostAlloc(driver, address: Out<usize>, len: usize, _flags: u32)
    needs Context, NoCapture => {
        address.set(driver.memory.allocate(len, Kind::Pinned)?)?;
    }

    fn cuMemFree_v2(driver, address: usize) needs Context, NoCapture => {
        let kinds = [Kind::Device, Kind::Pooled, Kind::Managed];
        driver.release(address, &kinds, Code::InvalidValue)?;
    }

    fn cuMemFreeAsync(driver, address: usize, _stream: usize) needs Context => {
        if address != 0 {
            driver.release(address, &[Kind::Device, Kind::Pooled], Code::InvalidValue)?;
        }
    }

    fn cuMemFreeHost(driver, address: usize) needs Context, NoCapture => {
        driver.release(address, &[Kind::Pinned], Code::InvalidValue)?;
    }

    fn cuMemHostRegister_v2(driver, address: usize, len: usize, _flags: u32)
    needs Context, NoCapture => {
        driver.memory.register(address, len)?;
    }

    fn cuMemHostUnregister(driver, address: usize) needs Context, NoCapture => {
        driver.release(address, &[Kind::Registered], Code::NotRegistered)?;
    }
}

// Pointers.
entry_points! {
    fn cuPointerGetAttributes(
        driver,
        count: u32,
        attributes: *const u32,
        values: *const Out<c_void>,
        address: usize,
    ) needs Init => {
        let block = driver.memory.find(address);

        for index in 0..count as usize {
            // SAFETY: the caller passes `count` attributes.
            let attribute = unsafe { *attributes.add(index) };
            // SAFETY: and as many places for their values.
            let value = unsafe { &*values.add(index) };

            match block {
                Some(block) => describe_block(block, attribute, value)?,
                None => describe_unknown(attribute, value)?,
            }
        }
    }

    fn cuPointerSetAttribute(driver, _value: *const c_void, attribute: u32, address: usize)
    needs Context => {
        let block = driver.memory.find(address).ok_or(Code::InvalidValue)?;
        require(attribute == SYNC_MEMOPS, Code::InvalidValue)?;
        require(block.kind != Kind::Pooled, Code::NotSupported)?;
    }
}

/// Gives one attribute of a pointer into `block`.
fn describe_block(block: &Block, attribute: u32, value: &Out<c_void>) -> Result {
    match attribute {
        // Stream-ordered allocations belong to no context.
        CONTEXT if block.kind == Kind::Pooled => value.cast::<usize>().set(0),
        CONTEXT => value.cast::<usize>().set(device::context_of(block.device)),
        MEMORY_TYPE if block.kind.is_on_host() => value.cast::<u32>().set(HOST_MEMORY),
        MEMORY_TYPE => value.cast::<u32>().set(DEVICE_MEMORY),
        IS_MANAGED => value.cast().set(u32::from(block.kind == Kind::Managed)),
        DEVICE_ORDINAL => value.cast::<i32>().set(block.device),
        IS_LEGACY_IPC_CAPABLE => value.cast().set(u32::from(block.kind == Kind::Device)),
        RANGE_START => value.cast::<usize>().set(block.address),
        RANGE_SIZE => value.cast::<usize>().set(block.len),
        _ => Err(Code::InvalidValue),
    }
}

/// Gives one attribute of a pointer that the driver doesn't know. That is no error.
fn describe_unknown(attribute: u32, value: &Out<c_void>) -> Result {
    match attribute {
        CONTEXT | RANGE_START | RANGE_SIZE => value.cast::<usize>().set(0),
        MEMORY_TYPE | IS_MANAGED | IS_LEGACY_IPC_CAPABLE => value.cast::<u32>().set(0),
        DEVICE_ORDINAL => value.cast::<i32>().set(NO_DEVICE),
        _ => Err(Code::InvalidValue),
    }
}
