//! Calls and one-way messages between two processes.

use actix::prelude::*;
use actix_mesh::BoxError;
use actix_mesh_integration::{
    data::Kind,
    other_build::OtherBuild,
    owner::{Echo, Note, TakeNotes},
    rig::{Rig, Setup},
};
use actix_rdma::{Rdma, Transport};

use crate::{
    limits::Limits,
    program,
    report::{ROUNDS, Report, Row, Samples},
};

async fn rig(transport: Transport) -> Rig {
    Rig::start_with(
        Setup::new(transport, Kind::Allocated),
        program(Rdma::default().transports([transport])),
    )
    .await
}

pub async fn echo(rig: &Rig) {
    let payload = fastrand::u64(..);
    assert_eq!(rig.owner.send(Echo { payload }).await, Ok(payload));
}

pub async fn call(report: &Report) -> Result<(), BoxError> {
    let rig = rig(Transport::Tcp).await;
    let mut limits = Limits::start(&rig.proc, 8).await?;
    let [mut raw, mut calls, mut mixed] = [(); 3].map(|()| Samples::default());
    for _ in 0..ROUNDS {
        raw.round(async || limits.tcp(8)).await;
        calls.round(async || echo(&rig).await).await;
        mixed
            .round(async || {
                rig.owner.do_send(Note { payload: 1 });
                echo(&rig).await;
            })
            .await;
    }
    limits.check(8);
    report.print(Row::limit("tcp_read", 8, &raw));
    report.print(
        Row::new("call", "tcp", 8)
            .timed(&calls)
            .against("tcp_read", &raw),
    );
    report.print(
        Row::new("send_then_call", "tcp", 8)
            .timed(&mixed)
            .against("call", &calls),
    );
    rig.proc.stop().await;
    Ok(())
}

/// Calls while bulk reads run between the same two procs.
pub async fn call_under_load(report: &Report) -> Result<(), BoxError> {
    for transport in [Transport::Shm, Transport::Tcp] {
        let rig = rig(transport).await;
        let (remote, local, mut calls) = (
            rig.expose(1 << 30, 1, true).await,
            rig.local(1 << 30, 2),
            Samples::default(),
        );
        rig.rdma.read(&remote, local.clone()).await?;
        let measure = async {
            for _ in 0..4 * ROUNDS {
                calls.round(async || echo(&rig).await).await;
            }
        };
        let load = async { while rig.rdma.read(&remote, local.clone()).await.is_ok() {} };
        tokio::select! {
            () = measure => report.print(Row::new("call_under_load", transport, 8).timed(&calls)),
            () = load => return Err("a bulk read failed".into()),
        }
        rig.proc.stop().await;
    }
    Ok(())
}

/// The same counting actor with nothing but actix.
struct Counter(u64);

impl Actor for Counter {
    type Context = Context<Self>;
}

impl Handler<Note> for Counter {
    type Result = ();

    fn handle(&mut self, note: Note, _: &mut Context<Self>) {
        self.0 += u64::from(note.payload != 0);
    }
}

impl Handler<TakeNotes> for Counter {
    type Result = u64;

    fn handle(&mut self, _: TakeNotes, _: &mut Context<Self>) -> u64 {
        std::mem::take(&mut self.0)
    }
}

const COUNT: u64 = 200_000;

async fn post_notes(rig: &Rig) {
    for payload in 1..=COUNT {
        rig.owner
            .post(Note { payload })
            .await
            .expect("the owner lives");
    }
    assert_eq!(rig.owner.send(TakeNotes {}).await, Ok(COUNT));
}

pub async fn one_way(report: &Report) -> Result<(), BoxError> {
    let (rig, counter) = (rig(Transport::Tcp).await, Counter(0).start());
    let (mut plain, mut remote) = (Samples::default(), Samples::default());
    for _ in 0..ROUNDS {
        plain
            .round(async || {
                (1..=COUNT).for_each(|payload| counter.do_send(Note { payload }));
                assert_eq!(counter.send(TakeNotes {}).await, Ok(COUNT));
            })
            .await;
        remote.round(async || post_notes(&rig).await).await;
    }
    let (plain, remote) = (plain.per(COUNT as usize), remote.per(COUNT as usize));
    report.print(Row::limit("actix_one_thread", 8, &plain));
    let row = Row::new("messages_per_s", "tcp", 8)
        .timed(&remote)
        .against("actix_one_thread", &plain);
    report.print(row.with("per_s", remote.median().recip() as u64));
    rig.proc.stop().await;
    Ok(())
}

/// Calls and one-way messages on `other`, in turn with the same on `usual`. The rows' names end in `suffix`.
pub async fn compare(report: &Report, usual: &Rig, other: &Rig, suffix: &str) {
    let mut calls: [Samples; 2] = Default::default();
    let mut notes: [Samples; 2] = Default::default();
    for _ in 0..ROUNDS {
        for (side, rig) in [usual, other].into_iter().enumerate() {
            calls[side].round(async || echo(rig).await).await;
            notes[side].round(async || post_notes(rig).await).await;
        }
    }

    let notes = notes.map(|samples| samples.per(COUNT as usize));
    for (case, [usual, other]) in [("call", calls), ("message", notes)] {
        report.print(Row::new(case, "tcp", 8).timed(&usual));
        let row = Row::new(&format!("{case}_{suffix}"), "tcp", 8).timed(&other);
        report.print(row.against(case, &usual));
    }
}

/// What it costs that the receiver is another build.
pub async fn other_build(report: &Report) -> Result<(), BoxError> {
    let copy = OtherBuild::of(&std::env::current_exe()?)?;
    let builder = program(Rdma::default()).command(copy.path(), ["other_build"]);
    let other = Rig::start_with(Setup::new(Transport::Tcp, Kind::Allocated), builder).await;
    let usual = rig(Transport::Tcp).await;

    compare(report, &usual, &other, "other_build").await;
    usual.proc.stop().await;
    other.proc.stop().await;
    Ok(())
}
