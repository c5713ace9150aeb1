//! How an embedded interpreter adds what only it knows to a proc's status.

use std::{pin::Pin, sync::Arc, time::Duration};

use super::types::{ActorStatus, Stacks};
use crate::Proc;

/// Looks into actors whose handlers run in an interpreter, as the Python package's do.
///
/// Both methods are called on the proc's I/O thread, so neither may block.
pub trait Inspector: Send + Sync + 'static {
    /// Adds the calls that `actor` is running, if it is one of the interpreter's.
    fn describe(&self, actor: &mut ActorStatus);

    /// The stacks of the interpreter's threads and tasks. It should take about `patience` at most.
    /// The asker gives up after three times that.
    fn stacks(&self, patience: Duration) -> Pin<Box<dyn Future<Output = Stacks> + Send + '_>>;
}

/// A proc keeps this as an extension.
pub(super) struct Installed(pub Box<dyn Inspector>);

impl Proc {
    /// Has `inspector` add to this proc's status. A proc keeps the first that it is given.
    pub fn inspect_with(&self, inspector: impl Inspector) {
        let installed = Arc::new(Installed(Box::new(inspector)));
        self.node.plugins.insert_extension(installed);
    }
}
