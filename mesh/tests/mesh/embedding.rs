//! The mesh inside other programs.

use actix::MailboxError;
use tracing::Instrument;
use tracing_subscriber::fmt::format::FmtSpan;

use crate::probe::*;

#[tokio::test(flavor = "multi_thread")]
async fn it_needs_no_actix_system() {
    let proc = builder().start().await.unwrap();
    let probe = probe_on_child(&proc).await;
    let recipient = probe.recipient::<Record>().unwrap();
    recipient.do_send(Record(1));
    tokio::spawn(recipient.send(Record(2)))
        .await
        .unwrap()
        .unwrap();
    assert_eq!(probe.send(Take()).await, Ok(vec![1, 2]));

    probe.stop().await;
    assert_eq!(recipient.send(Record(3)).await, Err(MailboxError::Closed));

    proc.stop().await;
}

#[actix::test]
async fn a_span_follows_a_call_across_procs() {
    if role().is_none() {
        let output = rerun("traced").output().await.unwrap();
        let log = String::from_utf8_lossy(&output.stdout);
        let handled = log
            .lines()
            .find(|line| line.starts_with("[procs=0] ") && line.contains("handle{"))
            .expect(&log);
        assert!(
            output.status.success()
                && handled.contains("msg=\"SpanName\"")
                && handled.contains("caller=\"train_step#"),
            "{log}"
        );

        return;
    }

    tracing_subscriber::fmt()
        .with_ansi(false)
        .with_span_events(FmtSpan::NEW)
        .init();
    let proc = builder()
        .stop_timeout(std::time::Duration::from_secs(60))
        .start()
        .await
        .unwrap();
    let probe = probe_on_child(&proc).await;
    assert_eq!(probe.send(SpanName()).await, Ok(None));

    let inside = async { probe.send(SpanName()).await }
        .instrument(tracing::info_span!("train_step"))
        .await;
    assert_eq!(inside, Ok(Some("handle".into())));

    proc.stop().await;
}
