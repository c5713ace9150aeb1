//! A proc's orderly stop.
//!
//! Every step is bounded, so a stop always ends. The order loses no message that can be saved:
//! what was sent is delivered before any actor ends, and actors end before the links that carry
//! their last replies.

use std::{mem, sync::Arc, time::Duration};

use actix_mesh_runtime::Deadline;
use futures_util::{FutureExt, future::join_all};
use tokio::time::timeout;

use super::{child::Child, state::Node};
use crate::{Cause, link::Link};

/// The least time that a stopping proc gives its last replies, and then its goodbyes.
const GOODBYE_WAIT: Duration = Duration::from_millis(500);

/// Waits for the request to stop, and carries it out.
pub(crate) async fn stop_when_asked(node: Arc<Node>) {
    node.stopping.cancelled().await;
    let grace = node.settings.stop_timeout;

    let links = node.links();
    let has_timed_out = timeout(grace, flush(&links)).await.is_err();
    let stalled = if has_timed_out {
        unflushed(links)
    } else {
        Vec::new()
    };

    // Children go first, so that their last calls to this proc's actors are still answered.
    stop_children(&node).await;

    let deadline = Deadline::after(grace);
    deadline.run(drain_users_actors(&node)).await;
    node.mailboxes.close();

    // A peer that is suspended has had its time.
    let mut links = node.links();
    links.retain(|link| !stalled.iter().any(|other| Arc::ptr_eq(link, other)));
    let _ = timeout(deadline.left().max(GOODBYE_WAIT), flush(&links)).await;

    leave_peers(&node).await;

    // The port is free again by the time that anyone here learns of the stop.
    close_listeners(&node).await;

    // The stop is announced last, since the process may exit then. It is announced even if a
    // plugin's destructor panics.
    let _announce = node.stopped.clone().drop_guard();

    // Plugins hold the proc, so the proc must let go of them.
    node.plugin_thread.release();
    node.proxy_thread.release();
    drop(node.plugins.take_all());
}

/// Waits until every peer holds all that was sent to it.
async fn flush(links: &[Arc<Link>]) {
    join_all(links.iter().map(|link| link.flushed())).await;
}

fn unflushed(mut links: Vec<Arc<Link>>) -> Vec<Arc<Link>> {
    links.retain(|link| link.flushed().now_or_never().is_none());
    links
}

/// A child that doesn't stop in time is killed, so this needs no limit of its own.
async fn stop_children(node: &Node) {
    let children = Vec::from_iter(node.children.iter().map(|child| child.clone()));

    for child in &children {
        child.stop.cancel();
    }
    join_all(children.into_iter().map(Child::finished)).await;
}

/// Lets the user's actors finish their mail. The mesh's and the plugins' go on serving meanwhile.
async fn drain_users_actors(node: &Node) {
    let mut inboxes = node.mailboxes.all();
    inboxes.retain(|inbox| !inbox.id.name().starts_with('$'));

    for inbox in &inboxes {
        inbox.drain();
    }
    join_all(inboxes.iter().map(|inbox| inbox.closed.cancelled())).await;
}

async fn leave_peers(node: &Node) {
    node.peers.lock().is_closed = true;
    let links = node.links();

    let goodbyes = join_all(links.iter().map(|link| link.leave()));
    let _ = timeout(GOODBYE_WAIT, goodbyes).await;

    for link in &links {
        node.mark_dead(link.peer, Cause::LocalStop);
    }
}

async fn close_listeners(node: &Node) {
    let listeners = mem::take(&mut *node.listeners.lock());

    for listener in &listeners {
        listener.abort();
    }
    join_all(listeners).await;
}
