//! The HTTP endpoint. It has a thread of its own, so a scrape waits for no actor and for no GIL.
//!
//! Whoever reaches it can make it walk the mesh. So it makes one walk at a time, and serves a
//! bounded number of connections, each for one request and a bounded time.

use std::{
    convert::Infallible,
    fmt, io,
    net::{SocketAddr, TcpListener},
    sync::{Arc, mpsc},
    thread::{self, JoinHandle},
    time::Duration,
};

use actix_mesh::plugin::{CloseOnFork, parse_address, socket2::Socket};
use actix_mesh_runtime::{Deadline, ForkGuarded, block_on};
use hyper::{
    Method, Request, Response, StatusCode, body::Incoming, header, server::conn::http1,
    service::service_fn,
};
use hyper_util::rt::{TokioIo, TokioTimer};
use tokio::{
    io::{Interest, unix::AsyncFd},
    net::TcpStream,
    sync::{Mutex, oneshot},
    task::JoinSet,
};

use crate::{CONTENT_TYPE, Scope, gather::DEFAULT_LIMIT, gather_within, instruments::note_scraped};

const MAX_CONNECTIONS: usize = 32;
const REQUEST_LIMIT: Duration = Duration::from_secs(5);
const CONNECTION_LIMIT: Duration = Duration::from_secs(60);
const PAUSE_AFTER_FAILURE: Duration = Duration::from_millis(100);
/// Prometheus says in this header how long it waits.
const SCRAPE_TIMEOUT: &str = "x-prometheus-scrape-timeout-seconds";

/// A running endpoint. Once this has been dropped, its port is free.
#[must_use = "dropping it stops the endpoint"]
pub struct Server {
    address: SocketAddr,
    _thread: ForkGuarded<StopOnDrop>,
}

struct StopOnDrop(Option<(oneshot::Sender<()>, JoinHandle<()>)>);

impl Drop for StopOnDrop {
    fn drop(&mut self) {
        if let Some((stop, thread)) = self.0.take() {
            drop(stop);
            let _ = thread.join();
        }
    }
}

impl Server {
    /// Where it listens, with the port that it got.
    pub fn address(&self) -> SocketAddr {
        self.address
    }
}

impl fmt::Debug for Server {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Server(http://{}/metrics)", self.address)
    }
}

/// Serves Prometheus at `address`, which is a host and a port. Port 0 takes any that is free.
///
/// `/metrics` has [all that this process leads to](crate::gather()), and `/metrics/process` only
/// its own procs. Anyone who reaches the address can read them. Procs may start before or after.
///
/// A spawned proc runs `main` up to the start of its proc, so call this after that start.
///
/// # Errors
///
/// [`io::ErrorKind::InvalidInput`] if `address` is no address, and else why it can't be bound.
pub fn serve(address: impl ToString) -> io::Result<Server> {
    let address = parse_address("the metrics' address", &address.to_string())
        .map_err(|error| io::Error::new(io::ErrorKind::InvalidInput, error))?;

    let listener = TcpListener::bind(&address).map_err(|error| {
        let cure = match error.kind() {
            io::ErrorKind::AddrInUse => "choose another port; one process can serve a whole job",
            _ => "give an address of this host",
        };
        let reason = format!("can't serve metrics at {address}: {error}; {cure}");
        io::Error::new(error.kind(), reason)
    })?;
    listener.set_nonblocking(true)?;
    let address = listener.local_addr()?;

    let (stop, stopped) = oneshot::channel();
    let thread = start_thread(CloseOnFork::new(Socket::from(listener)), stopped)?;

    note_scraped();
    Ok(Server {
        address,
        _thread: ForkGuarded::new(StopOnDrop(Some((stop, thread)))),
    })
}

fn start_thread(
    listener: CloseOnFork<Socket>,
    stopped: oneshot::Receiver<()>,
) -> io::Result<JoinHandle<()>> {
    let (report, started) = mpsc::channel();

    let main = move || {
        let served = block_on(async {
            let listener = listener.register()?;
            let _ = report.send(Ok(()));

            tokio::select! {
                _ = stopped => Ok(()),
                never = accept_all(&listener) => match never {},
            }
        });
        let _ = report.send(served.flatten());
    };
    let thread = thread::Builder::new().name("mesh-metrics".into());
    let thread = thread.spawn(main)?;

    started.recv().map_err(io::Error::other)??;
    Ok(thread)
}

async fn accept_all(listener: &AsyncFd<CloseOnFork<Socket>>) -> Infallible {
    let walking = Arc::new(Mutex::new(()));
    let mut connections = JoinSet::new();

    loop {
        if connections.len() == MAX_CONNECTIONS {
            connections.join_next().await;
        }

        match listener.async_io(Interest::READABLE, accept).await {
            Ok(stream) => {
                let serving = serve_connection(stream, walking.clone());
                connections.spawn(Deadline::after(CONNECTION_LIMIT).run(serving));
            }
            Err(error) => {
                tracing::debug!(%error, "can't accept a scrape");
                tokio::time::sleep(PAUSE_AFTER_FAILURE).await;
            }
        }
    }
}

fn accept(listener: &CloseOnFork<Socket>) -> io::Result<TcpStream> {
    let (socket, _) = listener.accept()?;
    socket.set_nonblocking(true)?;
    TcpStream::from_std(socket.into())
}

async fn serve_connection(stream: TcpStream, walking: Arc<Mutex<()>>) {
    let service = service_fn(|request| {
        let walking = walking.clone();
        async move { respond(request, &walking).await }
    });

    let served = http1::Builder::new()
        .keep_alive(false)
        .half_close(true)
        .timer(TokioTimer::new())
        .header_read_timeout(REQUEST_LIMIT)
        .serve_connection(TokioIo::new(stream), service);
    if let Err(error) = served.await {
        tracing::debug!(%error, "a scrape broke off");
    }
}

async fn respond(
    request: Request<Incoming>,
    walking: &Mutex<()>,
) -> hyper::http::Result<Response<String>> {
    let response = Response::builder().header(header::CONTENT_TYPE, CONTENT_TYPE);

    let scope = match request.uri().path().trim_end_matches('/') {
        "/metrics" => Scope::Mesh,
        "/metrics/process" => Scope::Process,
        _ => {
            let advice = "there are /metrics and /metrics/process\n";
            return response.status(StatusCode::NOT_FOUND).body(advice.into());
        }
    };
    if !matches!(*request.method(), Method::GET | Method::HEAD) {
        let refusal = response.status(StatusCode::METHOD_NOT_ALLOWED);
        return refusal
            .header(header::ALLOW, "GET, HEAD")
            .body(String::new());
    }

    let limit = time_for_walk(&request).unwrap_or(DEFAULT_LIMIT);
    let _only_walk = match scope {
        Scope::Mesh => Some(walking.lock().await),
        Scope::Process => None,
    };
    response.body(gather_within(scope, limit).await.to_text())
}

/// Half of the scraper's own limit, so that a stalled proc doesn't cost it the others' metrics.
fn time_for_walk(request: &Request<Incoming>) -> Option<Duration> {
    let seconds = request.headers().get(SCRAPE_TIMEOUT)?.to_str().ok()?;
    let limit = Duration::try_from_secs_f64(seconds.parse().ok()?).ok()?;
    Some(limit.min(CONNECTION_LIMIT) / 2)
}
