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
    report::{ROUNDS, Report, Row, Samples},
    setup::{self, program},
};

async fn rig(transport: Transport) -> Rig {
    setup::rig(Setup::new(transport, Kind::Allocated)).await
}

/// One call, and a check of its answer.
async fn echo(rig: &Rig) {
    let payload = fastrand::u64(..);
    assert_eq!(rig.owner.send(Echo { payload }).await, Ok(payload));
}

/// A call beside a bare round trip on TCP, and a call that follows a one-way message.
pub async fn call(report: &Report) -> Result<(), BoxError> {
    let rig = rig(Transport::Tcp).await;
    let mut limits = Limits::start(&rig.proc, 8).await?;

    let send_then_call = async || {
        rig.owner.do_send(Note { payload: 1 });
        echo(&rig).await;
    };

    let mut raw = Samples::default();
    let mut calls = Samples::default();
    let mut mixed = Samples::default();
    for _ in 0..ROUNDS {
        raw.round(async || limits.tcp(8)).await;
        calls.round(async || echo(&rig).await).await;
        mixed.round(send_then_call).await;
    }
    limits.check(8);

    let row = |case, samples| Row::new(case, "tcp", 8).timed(samples);
    report.print(Row::limit("tcp_read", 8, &raw));
    report.print(row("call", &calls).against("tcp_read", &raw));
    report.print(row("send_then_call", &mixed).against("call", &calls));

    rig.proc.stop().await;
    Ok(())
}

/// Calls while bulk reads run between the same two procs.
pub async fn call_under_load(report: &Report) -> Result<(), BoxError> {
    for transport in [Transport::Shm, Transport::Tcp] {
        let rig = rig(transport).await;
        let remote = rig.expose(1 << 30, 1, true).await;
        let local = rig.local(1 << 30, 2);
        let mut calls = Samples::default();
        rig.rdma.read(&remote, local.clone()).await?;

        let measure = async {
            for _ in 0..4 * ROUNDS {
                calls.round(async || echo(&rig).await).await;
            }
        };
        let load = async { while rig.rdma.read(&remote, local.clone()).await.is_ok() {} };

        tokio::select! {
            () = measure => {}
            () = load => return Err("a bulk read failed".into()),
        }

        report.print(Row::new("call_under_load", transport, 8).timed(&calls));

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

/// The one-way messages in one sample.
const COUNT: u64 = 200_000;

/// Posts them, and waits until all have been handled.
async fn post_notes(rig: &Rig) {
    for payload in 1..=COUNT {
        rig.owner
            .post(Note { payload })
            .await
            .expect("the owner lives");
    }
    assert_eq!(rig.owner.send(TakeNotes {}).await, Ok(COUNT));
}

/// One-way messages to another process, beside those to an actor on the same thread.
pub async fn one_way(report: &Report) -> Result<(), BoxError> {
    let rig = rig(Transport::Tcp).await;
    let counter = Counter(0).start();
    let send_locally = async || {
        for payload in 1..=COUNT {
            counter.do_send(Note { payload });
        }
        assert_eq!(counter.send(TakeNotes {}).await, Ok(COUNT));
    };

    let mut plain = Samples::default();
    let mut remote = Samples::default();
    for _ in 0..ROUNDS {
        plain.round(send_locally).await;
        remote.round(async || post_notes(&rig).await).await;
    }

    let plain = plain.per(COUNT as usize);
    let remote = remote.per(COUNT as usize);
    report.print(Row::limit("actix_one_thread", 8, &plain));
    let row = Row::new("messages_per_s", "tcp", 8)
        .timed(&remote)
        .against("actix_one_thread", &plain);
    report.print(row.with("per_s", remote.median().recip() as u64));

    rig.proc.stop().await;
    Ok(())
}

/// Calls and one-way messages on `other`, in turn with the same on `usual`. The rows' names end in
/// `suffix`.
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
