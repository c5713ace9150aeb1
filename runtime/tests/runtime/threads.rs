use std::{sync::mpsc, thread};

use actix_mesh_runtime::{SharedThread, ThreadPool, block_on, blocking, in_parallel};

#[test]
fn a_pool_can_be_dropped_on_its_own_thread() {
    let pool = ThreadPool::start("test", 1).unwrap();
    let handle = pool.handle().unwrap().clone();
    let (report, dropped) = mpsc::channel();

    handle.spawn(async move {
        drop(pool);
        report.send(()).unwrap();
    });

    assert_eq!(dropped.recv(), Ok(()));
}

#[test]
fn a_blocking_call_holds_up_no_other_task() {
    let pool = ThreadPool::start("test", 1).unwrap();
    let handle = pool.handle().unwrap();

    let waiting = handle.spawn(async {
        let (send, receive) = mpsc::channel();
        tokio::spawn(async move { send.send(7) });
        blocking(|| receive.recv())
    });

    assert_eq!(block_on(waiting).unwrap().unwrap(), Ok(7));
}

#[test]
fn a_shared_thread_outlives_a_panic_and_ends_with_its_last_user() {
    let first = SharedThread::start("sha\0red").unwrap();
    let second = first.clone();
    first.run(|| panic!("one user's bug")).unwrap();
    drop(first);

    let (report, reports) = mpsc::channel();
    let job = move || {
        let name = thread::current().name().map(str::to_owned);
        report.send(name).unwrap();
        // This keeps the sender for as long as the thread runs.
        actix::spawn(async move {
            let _kept = report;
            std::future::pending::<()>().await;
        });
    };
    second.run(job).unwrap();
    assert_eq!(reports.recv(), Ok(Some("shared".to_owned())));

    drop(second);
    assert_eq!(reports.recv(), Err(mpsc::RecvError));
}

#[test]
fn parallel_work_keeps_its_order_and_gives_the_first_error() {
    let items: Vec<usize> = (0..1000).collect();
    let double = |item: &usize| Ok::<_, usize>(item * 2);
    let fail_some = |&item: &usize| if item % 400 == 399 { Err(item) } else { Ok(()) };

    for bytes in [0, 1 << 30] {
        let doubled = (0..1000).map(|item| item * 2).collect();
        assert_eq!(in_parallel(&items, bytes, double), Ok(doubled));
        assert_eq!(in_parallel(&items, bytes, fail_some), Err(399));
    }
}
