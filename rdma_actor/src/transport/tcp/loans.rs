//! The exposures whose pages sockets hold, so that revocation can take them back.

use std::{sync::Arc, time::Duration};

use futures_util::future::join_all;
use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;

use crate::table::Entry;

/// How long a revocation lets a read go on. Ending it sooner would make the reader repeat the ops beside it.
const PATIENCE: Duration = Duration::from_secs(1);

struct Terms {
    entries: Vec<Arc<Entry>>,
    recalled: CancellationToken,
    ended: CancellationToken,
}

#[derive(Clone, Default)]
pub(super) struct Loans(Arc<Mutex<Vec<Arc<Terms>>>>);

/// While it lives, its exposures are not released.
pub(super) struct Loan(Loans, Arc<Terms>);

impl Loans {
    /// To be called before the pages are pinned, so that a revocation either sees the loan or prevents it.
    pub fn begin(&self, entries: Vec<Arc<Entry>>) -> Loan {
        let terms = Arc::new(Terms {
            entries,
            recalled: CancellationToken::new(),
            ended: CancellationToken::new(),
        });
        self.0.lock().push(terms.clone());
        Loan(self.clone(), terms)
    }

    fn of(&self, entry: &Entry) -> Vec<Arc<Terms>> {
        let lends_it = |terms: &&Arc<Terms>| {
            terms
                .entries
                .iter()
                .any(|lent| std::ptr::eq(&**lent, entry))
        };
        self.0.lock().iter().filter(lends_it).cloned().collect()
    }

    pub fn hold(&self, entry: &Entry) -> bool {
        !self.of(entry).is_empty()
    }

    /// Ends once no socket has the pages of this revoked exposure.
    pub async fn recall(&self, entry: &Entry) {
        let recall = async |terms: Arc<Terms>| {
            let _ = tokio::time::timeout(PATIENCE, terms.ended.cancelled()).await;
            terms.recalled.cancel();
            terms.ended.cancelled().await;
        };
        join_all(self.of(entry).into_iter().map(recall)).await;
    }
}

impl Loan {
    pub fn recalled(&self) -> impl Future<Output = ()> + use<> {
        self.1.recalled.clone().cancelled_owned()
    }
}

impl Drop for Loan {
    fn drop(&mut self) {
        self.0.0.lock().retain(|terms| !Arc::ptr_eq(terms, &self.1));
        self.1.ended.cancel();
    }
}
