//! An actix-web service with `stop_on_signals`, under a service manager that signals all its
//! processes.

use std::{
    io::{BufRead, BufReader, Read, Write},
    net::{TcpListener, TcpStream},
    process::{Command, Stdio},
    time::Duration,
};

use actix::prelude::*;
use actix_mesh::{BoxError, Place, Proc, RemoteAddr, Spawnable, remote};
use actix_web::{App, HttpServer, web};
use tokio::signal::unix::{SignalKind, signal};

const TEST: &str = "a_request_in_flight_is_answered_and_main_goes_on";

#[derive(Message, serde::Serialize, serde::Deserialize)]
#[rtype(result = "u32")]
struct ProcessId;

struct Worker;

impl Actor for Worker {
    type Context = Context<Self>;
}

impl Handler<ProcessId> for Worker {
    type Result = u32;

    fn handle(&mut self, _: ProcessId, _: &mut Context<Self>) -> u32 {
        std::process::id()
    }
}

impl Spawnable for Worker {
    type Args = ();

    async fn build((): (), _: Place) -> Result<Self, BoxError> {
        Ok(Self)
    }
}

remote!(Worker: ProcessId);

/// It still needs the worker well after the signal.
async fn slow_request(worker: web::Data<RemoteAddr<Worker>>) -> String {
    let mut terminate = signal(SignalKind::terminate()).unwrap();
    println!("in flight {}", worker.send(ProcessId).await.unwrap());
    terminate.recv().await;
    let ended = tokio::time::timeout(Duration::from_secs(2), worker.ended()).await;
    format!("{:?} {:?}", ended.ok(), worker.send(ProcessId).await)
}

async fn be_the_service() -> Result<(), BoxError> {
    let proc = Proc::builder()
        .actor::<Worker>()
        .stop_on_signals()
        .start()
        .await?;
    let procs = proc.spawn([("workers", 1)]).await?;
    let worker = web::Data::new(procs.spawn::<Worker>("worker", &()).at_rank(0).await?);

    let listener = TcpListener::bind("127.0.0.1:0")?;
    println!("listening {}", listener.local_addr()?);
    let app = move || {
        App::new()
            .app_data(worker.clone())
            .route("/", web::get().to(slow_request))
    };
    HttpServer::new(app)
        .workers(1)
        .listen(listener)?
        .run()
        .await?;

    println!("went on {:?}", procs.stop().await.values());
    Ok(())
}

#[actix::test]
async fn a_request_in_flight_is_answered_and_main_goes_on() {
    if std::env::var_os("IS_SERVICE").is_some() {
        return be_the_service().await.unwrap();
    }
    let mut service = Command::new(std::env::current_exe().unwrap())
        .args([TEST, "--exact", "--nocapture", "--quiet"])
        .env("IS_SERVICE", "yes")
        .stdout(Stdio::piped())
        .spawn()
        .unwrap();
    let mut lines = BufReader::new(service.stdout.take().unwrap())
        .lines()
        .map(Result::unwrap);
    let mut after = |prefix| {
        lines
            .find_map(|line| Some(line.strip_prefix(prefix)?.to_owned()))
            .unwrap()
    };

    let mut request = TcpStream::connect(after("listening ")).unwrap();
    request.write_all(b"GET / HTTP/1.0\r\n\r\n").unwrap();
    let worker = after("in flight ");
    let kill = format!("kill -TERM {worker} {}", service.id());
    assert!(
        Command::new("sh")
            .args(["-c", &kill])
            .status()
            .unwrap()
            .success()
    );

    let mut answer = String::new();
    request.read_to_string(&mut answer).unwrap();
    assert!(answer.ends_with(&format!("None Ok({worker})")), "{answer}");
    assert_eq!(after("went on "), "[ShutDown]");
    assert!(service.wait().unwrap().success());
}
