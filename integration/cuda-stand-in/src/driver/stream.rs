//! Streams, events, copies and graph capture. Queued work runs only when something waits for it.

use std::cell::Cell;
use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;
use std::thread::ThreadId;

use super::{Code, Driver, Out, Result, device, require, undefined};

const GLOBAL: u32 = 0;
const RELAXED: u32 = 2;
/// Handles up to this one name a context's default streams.
const PER_THREAD: usize = 2;

thread_local!(static CAPTURE_MODE: Cell<u32> = const { Cell::new(GLOBAL) });

/// A point in a stream: how many of its tasks come before it.
#[derive(Clone, Copy)]
pub(super) struct Point {
    stream: usize,
    tasks: usize,
}

/// Addresses here are where the bytes really are.
enum Task {
    Copy { to: usize, from: usize, len: usize },
    Upload { to: usize, bytes: Vec<u8> },
    Fill { to: usize, byte: u8, len: usize },
    Wait(Point),
}

impl Task {
    fn touches(&self, bytes: &Range<usize>) -> bool {
        match self {
            Self::Copy { to, from, .. } => bytes.contains(to) || bytes.contains(from),
            Self::Upload { to, .. } | Self::Fill { to, .. } => bytes.contains(to),
            Self::Wait(_) => false,
        }
    }

    fn run(self) {
        // SAFETY: the ranges were checked when queued, and a block is released only after the tasks that use it.
        unsafe {
            match self {
                Self::Copy { to, from, len } => {
                    std::ptr::copy_nonoverlapping(from as *const u8, to as *mut u8, len)
                }
                Self::Upload { to, bytes } => {
                    std::ptr::copy_nonoverlapping(bytes.as_ptr(), to as *mut u8, bytes.len())
                }
                Self::Fill { to, byte, len } => (to as *mut u8).write_bytes(byte, len),
                Self::Wait(_) => {}
            }
        }
    }
}

struct Capture {
    thread: ThreadId,
    mode: u32,
    spoiled: bool,
}

#[derive(Default)]
pub(super) struct Stream {
    device: i32,
    /// Whether the legacy stream waits for this one.
    blocking: bool,
    pub held: bool,
    queue: VecDeque<Task>,
    done: usize,
    capture: Option<Capture>,
}

pub(super) struct Event {
    device: i32,
    point: Option<Point>,
    queried: bool,
}

#[derive(Default)]
pub(super) struct Work {
    pub streams: BTreeMap<usize, Stream>,
    pub events: BTreeMap<usize, Event>,
    handles: usize,
}

impl Work {
    fn new_handle(&mut self) -> usize {
        self.handles += 16;
        0xD0_0000 + self.handles
    }

    fn stream(&mut self, handle: usize) -> Result<&mut Stream> {
        self.streams.get_mut(&handle).ok_or(Code::InvalidHandle)
    }

    /// The key of a stream. A legacy stream's key is its context.
    fn key(&mut self, handle: usize) -> Result<usize> {
        if handle > PER_THREAD {
            return self.stream(handle).map(|_| handle);
        }
        let device = device::current()?;
        let key = device::context_of(device);
        self.streams.entry(key).or_insert_with(|| Stream {
            device,
            ..Stream::default()
        });
        Ok(key)
    }

    /// The streams that the legacy stream `key` waits for.
    fn blockers(&mut self, key: usize) -> impl Iterator<Item = (&usize, &mut Stream)> {
        self.streams
            .iter_mut()
            .filter(move |(_, stream)| stream.blocking && device::context_of(stream.device) == key)
    }

    /// The end of a stream that is about to be used for real. That spoils a capture which involves it.
    fn end_of(&mut self, handle: usize) -> Result<Point> {
        let key = self.key(handle)?;
        let mut waits = Vec::new();
        for (&other, stream) in self.blockers(key) {
            if let Some(capture) = &mut stream.capture {
                capture.spoiled = true;
                return Err(Code::CaptureImplicit);
            }
            if !stream.queue.is_empty() {
                waits.push(Task::Wait(Point {
                    stream: other,
                    tasks: stream.done + stream.queue.len(),
                }));
            }
        }
        let stream = self.stream(key)?;
        if let Some(capture) = &mut stream.capture {
            capture.spoiled = true;
            return Err(Code::CaptureUnsupported);
        }
        stream.queue.extend(waits);
        Ok(Point {
            stream: key,
            tasks: stream.done + stream.queue.len(),
        })
    }

    fn enqueue(&mut self, handle: usize, task: Task) -> Result {
        let key = self.end_of(handle)?.stream;
        self.stream(key)?.queue.push_back(task);
        Ok(())
    }

    fn reached(&self, point: Point) -> bool {
        self.streams
            .get(&point.stream)
            .is_none_or(|stream| stream.done >= point.tasks)
    }

    fn run_to(&mut self, point: Point) -> Result {
        while !self.reached(point) {
            let stream = self.stream(point.stream)?;
            require(!stream.held, Code::Blocked)?;
            if let Some(&Task::Wait(other)) = stream.queue.front() {
                self.run_to(other)?;
            }
            let stream = self.stream(point.stream)?;
            stream.done += 1;
            stream.queue.pop_front().into_iter().for_each(Task::run);
        }
        Ok(())
    }

    fn synchronize(&mut self, handle: usize) -> Result {
        let end = self.end_of(handle)?;
        self.run_to(end)
    }

    fn finish(&mut self, chosen: impl Fn(&Stream) -> bool) -> Result {
        let end = |(&key, stream): (&usize, &Stream)| Point {
            stream: key,
            tasks: stream.done + stream.queue.len(),
        };
        let ends: Vec<_> = self
            .streams
            .iter()
            .filter(|(_, stream)| chosen(stream))
            .map(end)
            .collect();
        ends.into_iter().try_for_each(|end| self.run_to(end))
    }

    pub fn touches(&self, bytes: &Range<usize>) -> bool {
        self.streams
            .values()
            .flat_map(|stream| &stream.queue)
            .any(|task| task.touches(bytes))
    }

    pub fn finish_users_of(&mut self, bytes: &Range<usize>) -> Result {
        self.finish(|stream| stream.queue.iter().any(|task| task.touches(bytes)))
    }

    pub fn forbid_during_capture(&mut self) -> Result {
        let (mode, thread) = (CAPTURE_MODE.get(), std::thread::current().id());
        let mut verdict = Ok(());
        for capture in self
            .streams
            .values_mut()
            .filter_map(|stream| stream.capture.as_mut())
        {
            let own = capture.thread == thread && capture.mode != RELAXED;
            if mode != RELAXED && (own || (mode == GLOBAL && capture.mode == GLOBAL)) {
                capture.spoiled = true;
                verdict = Err(Code::CaptureUnsupported);
            }
        }
        verdict
    }
}

impl Driver {
    fn copy(&mut self, to: usize, from: usize, len: usize, stream: usize) -> Result {
        if len == 0 {
            return Ok(());
        }
        if to.abs_diff(from) < len {
            undefined("the two ends of a copy overlap");
        }
        match (
            self.memory.resolve(to, len)?,
            self.memory.resolve(from, len)?,
        ) {
            (Some(to), Some(from)) => self.work.enqueue(stream, Task::Copy { to, from, len }),
            // Pageable memory is read at once, but arrives late.
            (Some(to), None) => {
                // SAFETY: the caller promises that the source is readable.
                let bytes = unsafe { std::slice::from_raw_parts(from as *const u8, len) }.to_vec();
                self.work.enqueue(stream, Task::Upload { to, bytes })
            }
            (None, source) => {
                self.work.synchronize(stream)?;
                Task::Copy {
                    to,
                    from: source.unwrap_or(from),
                    len,
                }
                .run();
                Ok(())
            }
        }
    }
}

entry_points! {
    fn cuMemcpyAsync(driver, to: usize, from: usize, len: usize, stream: usize) needs Context => {
        driver.copy(to, from, len, stream)?
    }
    fn cuMemcpyHtoDAsync_v2(driver, to: usize, from: usize, len: usize, stream: usize) needs Context => {
        driver.copy(to, from, len, stream)?
    }
    fn cuMemcpyDtoHAsync_v2(driver, to: usize, from: usize, len: usize, stream: usize) needs Context => {
        driver.copy(to, from, len, stream)?
    }
    fn cuMemsetD8Async(driver, to: usize, byte: u8, len: usize, stream: usize) needs Context => {
        let to = driver.memory.resolve(to, len)?.ok_or(Code::InvalidValue)?;
        driver.work.enqueue(stream, Task::Fill { to, byte, len })?
    }

    fn cuStreamCreate(driver, stream: Out<usize>, flags: u32) needs Context => {
        let (handle, device) = (driver.work.new_handle(), device::current()?);
        driver.work.streams.insert(handle, Stream { device, blocking: flags == 0, ..Stream::default() });
        stream.set(handle)?
    }
    fn cuStreamDestroy_v2(driver, stream: usize) needs Init => {
        driver.work.synchronize(stream)?;
        driver.work.streams.remove(&stream)
    }
    fn cuStreamGetCtx(driver, stream: usize, context: Out<usize>) needs Init => {
        let key = driver.work.key(stream)?;
        context.set(device::context_of(driver.work.stream(key)?.device))?
    }
    fn cuStreamSynchronize(driver, stream: usize) needs Context, NoCapture => { driver.work.synchronize(stream)? }
    fn cuCtxSynchronize(driver) needs Context, NoCapture => {
        let device = device::current()?;
        driver.work.finish(|stream| stream.device == device)?
    }
    fn cuStreamQuery(driver, stream: usize) needs Context, NoCapture => {
        let end = driver.work.end_of(stream)?;
        require(driver.work.reached(end), Code::NotReady)?
    }
    fn cuStreamWaitEvent(driver, stream: usize, event: usize, _flags: u32) needs Context => {
        if let Some(point) = driver.work.events.get(&event).ok_or(Code::InvalidHandle)?.point {
            driver.work.enqueue(stream, Task::Wait(point))?
        }
    }

    fn cuEventCreate(driver, event: Out<usize>, _flags: u32) needs Context => {
        let handle = driver.work.new_handle();
        driver.work.events.insert(handle, Event { device: device::current()?, point: None, queried: false });
        event.set(handle)?
    }
    fn cuEventDestroy_v2(driver, event: usize) needs Init => {
        driver.work.events.remove(&event).ok_or(Code::InvalidHandle)?
    }
    fn cuEventRecord(driver, event: usize, stream: usize) needs Context => {
        let end = driver.work.end_of(stream)?;
        let device = driver.work.stream(end.stream)?.device;
        let event = driver.work.events.get_mut(&event).filter(|event| event.device == device);
        *event.ok_or(Code::InvalidHandle)? = Event { device, point: Some(end), queried: false }
    }
    fn cuEventQuery(driver, event: usize) needs Init, NoCapture => {
        let event = driver.work.events.get_mut(&event).ok_or(Code::InvalidHandle)?;
        let Some(point) = event.point else { return Ok(()) };
        let asked_before = std::mem::replace(&mut event.queried, true);
        require(driver.work.reached(point) || (asked_before && driver.work.run_to(point).is_ok()), Code::NotReady)?
    }
    fn cuEventSynchronize(driver, event: usize) needs Init, NoCapture => {
        if let Some(point) = driver.work.events.get(&event).ok_or(Code::InvalidHandle)?.point {
            driver.work.run_to(point)?
        }
    }

    fn cuThreadExchangeStreamCaptureMode(_driver, mode: *mut u32) needs Init => {
        // SAFETY: the caller passes a mode to read and overwrite.
        unsafe { *mode = CAPTURE_MODE.replace(*mode) }
    }
    fn cuStreamBeginCapture_v2(driver, stream: usize, mode: u32) needs Context => {
        require(stream > PER_THREAD, Code::CaptureUnsupported)?;
        driver.work.stream(stream)?.capture = Some(Capture { thread: std::thread::current().id(), mode, spoiled: false })
    }
    // Nothing is recorded, so there is no graph: the result only tells whether the capture survived.
    fn cuStreamEndCapture(driver, stream: usize, graph: Out<usize>) needs Context => {
        let capture = driver.work.stream(stream)?.capture.take().ok_or(Code::InvalidValue)?;
        graph.set(0)?;
        require(!capture.spoiled, Code::CaptureInvalidated)?
    }
    fn cuStreamIsCapturing(driver, stream: usize, status: Out<u32>) needs Context => {
        let key = driver.work.key(stream)?;
        require(driver.work.blockers(key).all(|(_, stream)| stream.capture.is_none()), Code::CaptureImplicit)?;
        status.set(driver.work.stream(key)?.capture.as_ref().map_or(0, |capture| 1 + u32::from(capture.spoiled)))?
    }
}
