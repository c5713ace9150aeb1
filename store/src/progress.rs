//! How far a long read or write has come.
//!
//! The work only stores two numbers, and whoever is interested looks at them. So no code of the
//! user's runs on the work's threads, where it could hold the work up or make it fail.

use std::pin::pin;

use tokio::sync::watch;

/// Work that reports does so about this many times.
const STEPS: usize = 100;
/// Stopping to report costs little beside moving this many bytes.
const STEP_BYTES: usize = 8 << 20;

/// The bytes done, and the bytes in all, of a pull, a fetch, a get, a load or a save. Clones show
/// the same numbers. Give it to one piece of work at a time.
///
/// ```
/// # use actix_tensor_store::*;
/// # #[actix::main] async fn main() -> Result<(), actix_mesh::BoxError> {
/// # let proc = actix_mesh::Proc::builder().plugin(actix_rdma::Rdma::default()).start().await?;
/// # let feed = Feed::start(&proc, "policy").await?;
/// # let weight = || Tensor::new(vec![0; 64], Dtype::U8, &[64]);
/// # let model = || weight().map(|weight| StateDict::from([("w".into(), weight)]));
/// # let publisher = Publisher::builder(&feed).start(&proc, &model()?).await?;
/// # let subscriber = Subscriber::builder(&feed).start(&proc, &model()?).await?;
/// let progress = Progress::new();
/// let pull = subscriber.pull().progress(&progress);
///
/// progress.during(pull, |done, total| println!("{done} of {total} bytes")).await?;
/// assert_eq!(progress.get(), Some((64, 64)));
/// # Ok(()) }
/// ```
#[derive(Debug, Clone, Default)]
pub struct Progress(watch::Sender<Option<(usize, usize)>>);

impl Progress {
    /// One that shows nothing yet.
    pub fn new() -> Self {
        Self::default()
    }

    /// The bytes done and the total, or `None` until the total is known. Once the work has
    /// succeeded they are equal. A pull that starts again counts from zero again.
    pub fn get(&self) -> Option<(usize, usize)> {
        *self.0.borrow()
    }

    /// Whether there is another clone, as there is while work that was given one goes on.
    pub fn is_shared(&self) -> bool {
        self.0.sender_count() > 1
    }

    /// Awaits `work`, and calls `report` with the bytes done and the total when those have changed.
    /// The calls are made in this task, so a slow one skips steps, and the bytes go on moving.
    pub async fn during<W: IntoFuture>(
        &self,
        work: W,
        mut report: impl FnMut(usize, usize),
    ) -> W::Output {
        let mut changes = self.0.subscribe();
        let mut work = pin!(work.into_future());
        let mut reported = None;

        loop {
            let output = tokio::select! {
                biased;
                output = &mut work => Some(output),
                _ = changes.changed() => None,
            };

            let now = self.get();
            if let Some((done, total)) = now.filter(|_| now != reported) {
                report(done, total);
                reported = now;
            }
            if let Some(output) = output {
                return output;
            }
        }
    }
}

/// The work's side of a [`Progress`], if it was given one.
#[derive(Debug, Clone, Default)]
pub(crate) struct Tracker(Option<Progress>);

impl Tracker {
    pub fn of(progress: &Progress) -> Self {
        Self(Some(progress.clone()))
    }

    /// Starts from zero.
    pub fn begin(&self, total: impl FnOnce() -> usize) {
        if let Some(Progress(state)) = &self.0 {
            state.send_replace(Some((0, total())));
        }
    }

    /// How many bytes the work should move between two reports. With nobody to tell, that is all.
    pub fn step(&self) -> usize {
        match self.0.as_ref().and_then(Progress::get) {
            Some((_, total)) => (total / STEPS).max(1).next_multiple_of(STEP_BYTES),
            None => usize::MAX,
        }
    }

    pub fn advance(&self, bytes: usize) {
        self.update(|done, total| total.min(done + bytes));
    }

    /// The work has succeeded.
    pub fn finish(&self) {
        self.update(|_, total| total);
    }

    fn update(&self, new_done: impl FnOnce(usize, usize) -> usize) {
        if let Some(Progress(state)) = &self.0 {
            state.send_modify(|state| {
                let (done, total) = state.get_or_insert_default();
                *done = new_done(*done, *total);
            });
        }
    }
}
