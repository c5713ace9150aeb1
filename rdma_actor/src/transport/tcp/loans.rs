//! The exposures whose pages sockets hold, so that a revocation can take them back.
//!
//! A connection begins a [`Loan`] before it lends any page, and ends it when the reader's receipt
//! has come, or its own socket has been reset. A revocation *recalls* the loans of its exposure: it
//! gives each a moment to end by itself, then tells its connection to reset, and waits for that.
//!
//! A loan holds up only the release of memory. An update goes ahead, and makes the read stale.

use std::{sync::Arc, time::Duration};

use futures_util::future::join_all;
use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;

use crate::table::Entry;

/// How long a revocation lets a read go on. Ending it sooner would make the reader repeat the ops
/// beside it.
const GRACE_PERIOD: Duration = Duration::from_secs(1);

/// What a connection and the revocations share of one loan.
struct LoanState {
    entries: Vec<Arc<Entry>>,
    /// Tells the connection to reset.
    recalled: CancellationToken,
    /// Cancelled once its socket has no more of the pages.
    ended: CancellationToken,
}

impl LoanState {
    fn includes(&self, entry: &Entry) -> bool {
        self.entries.iter().any(|lent| std::ptr::eq(&**lent, entry))
    }

    async fn recall(&self) {
        let _ = tokio::time::timeout(GRACE_PERIOD, self.ended.cancelled()).await;
        self.recalled.cancel();
        self.ended.cancelled().await;
    }
}

/// The loans of one proc, of which each connection has at most one. Clones share them.
#[derive(Clone, Default)]
pub(super) struct Loans {
    open: Arc<Mutex<Vec<Arc<LoanState>>>>,
}

impl Loans {
    /// To be called before the pages are pinned, so that a revocation either sees the loan or
    /// prevents the pin.
    pub fn begin(&self, entries: Vec<Arc<Entry>>) -> Loan {
        let state = Arc::new(LoanState {
            entries,
            recalled: CancellationToken::new(),
            ended: CancellationToken::new(),
        });
        self.open.lock().push(state.clone());

        Loan {
            loans: self.clone(),
            state,
        }
    }

    /// Whether a socket may have pages of this exposure.
    pub fn is_lent(&self, entry: &Entry) -> bool {
        self.open.lock().iter().any(|loan| loan.includes(entry))
    }

    /// Ends once no socket has the pages of this revoked exposure.
    pub async fn recall(&self, entry: &Entry) {
        let loans = self.loans_of(entry);
        join_all(loans.iter().map(|loan| loan.recall())).await;
    }

    fn loans_of(&self, entry: &Entry) -> Vec<Arc<LoanState>> {
        let open = self.open.lock();
        let including = open.iter().filter(|loan| loan.includes(entry));
        including.cloned().collect()
    }
}

/// While it lives, its exposures are not released.
pub(super) struct Loan {
    loans: Loans,
    state: Arc<LoanState>,
}

impl Loan {
    /// Ends when a revocation will wait no longer. The socket must then be reset.
    pub fn recalled(&self) -> impl Future<Output = ()> + use<> {
        self.state.recalled.clone().cancelled_owned()
    }
}

impl Drop for Loan {
    fn drop(&mut self) {
        let is_another = |loan: &Arc<LoanState>| !Arc::ptr_eq(loan, &self.state);
        self.loans.open.lock().retain(is_another);

        self.state.ended.cancel();
    }
}
