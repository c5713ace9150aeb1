use std::{
    sync::{Arc, mpsc},
    thread,
    time::Duration,
};

use actix_mesh_runtime::{Aborted, Cancel, Op, Start, ThreadPool, block_on, yield_now};
use tokio::sync::oneshot;
use tokio_util::sync::CancellationToken;

const STARTS: [Start; 3] = [Start::OnRuntime, Start::Inline, Start::InlineAndSpin];

/// Its guard is a clone of `held`, so a test can count guards.
#[derive(Clone, Default)]
pub struct Stop {
    pub token: CancellationToken,
    pub held: Arc<()>,
}

impl Cancel for Stop {
    fn cancel(&self) -> impl Send + use<> {
        self.token.cancel();
        self.held.clone()
    }
}

fn pool() -> ThreadPool {
    ThreadPool::start("test", 2).unwrap()
}

fn start<T: Send + 'static>(
    pool: &ThreadPool,
    start: Start,
    future: impl Future<Output = T> + Send + 'static,
) -> Op<T, Stop> {
    Op::start(pool.handle().unwrap(), start, Stop::default(), future)
}

#[test]
fn the_first_step_is_taken_where_it_was_asked_for() {
    let pool = pool();

    for how in STARTS {
        let op = start(&pool, how, async {
            let first = thread::current().id();
            yield_now().await;
            (first, thread::current().id())
        });

        let (first, second) = op.wait().unwrap();
        assert_eq!(first == thread::current().id(), how != Start::OnRuntime);
        assert_ne!(second, thread::current().id());
    }
}

#[test]
fn it_can_be_awaited_or_blocked_on() {
    let pool = pool();

    for how in STARTS {
        let (send, receive) = oneshot::channel();
        let op = start(&pool, how, async { receive.await.unwrap() });
        assert_eq!(op.wait_for(Duration::from_millis(1)), None);
        assert!(!op.is_done());

        thread::scope(|scope| {
            let waiters = [(); 3].map(|()| scope.spawn(|| op.wait()));
            send.send(7).unwrap();
            for waiter in waiters {
                assert_eq!(waiter.join().unwrap(), Ok(7));
            }
        });

        assert!(op.is_done());
        assert_eq!(block_on(op).unwrap(), Ok(7));
    }
}

#[test]
fn no_wake_up_is_lost_between_the_caller_and_the_pool() {
    let pool = pool();

    let awaited = async {
        for round in 0..3000 {
            let op = start(&pool, STARTS[round % 3], async move {
                for _ in 0..round % 5 {
                    yield_now().await;
                }
                round
            });
            assert_eq!(op.await, Ok(round));
        }
    };
    block_on(awaited).unwrap();
}

#[test]
fn a_panic_in_any_step_ends_the_op() {
    let pool = pool();

    for how in STARTS {
        for steps in 0..3 {
            let op = start(&pool, how, async move {
                for _ in 0..steps {
                    yield_now().await;
                }
                panic!("after {steps} steps");
            });

            let message = format!("after {steps} steps");
            assert_eq!(op.wait(), Err::<(), _>(Aborted::Panicked(message)));
        }
    }
}

#[test]
fn a_panic_in_its_destructor_ends_the_op() {
    struct Bomb;

    impl Drop for Bomb {
        fn drop(&mut self) {
            panic!("in a destructor");
        }
    }

    let pool = pool();
    let bomb = Bomb;
    let op = start(
        &pool,
        Start::Inline,
        std::future::poll_fn(move |_| {
            let _kept_past_the_end = &bomb;
            std::task::Poll::Ready(())
        }),
    );

    assert_eq!(op.wait(), Err(Aborted::Panicked("in a destructor".into())));
}

#[test]
fn a_cancelled_op_runs_to_its_end_and_keeps_one_guard_until_then() {
    let pool = pool();
    let stop = Stop::default();
    let token = stop.token.clone();
    let guards = Arc::downgrade(&stop.held);
    let (let_end, may_end) = oneshot::channel();

    let op = Op::start(pool.handle().unwrap(), Start::Inline, stop, async move {
        token.cancelled().await;
        may_end.await.unwrap()
    });
    op.cancel();
    op.cancel();
    assert_eq!(guards.strong_count(), 2);

    let_end.send("wound up").unwrap();
    assert_eq!(op.wait(), Ok("wound up"));
    op.cancel();
    assert_eq!(guards.strong_count(), 1);
}

#[test]
fn dropping_cancels_and_detaching_does_not() {
    let pool = pool();

    for is_detached in [false, true] {
        let stop = Stop::default();
        let token = stop.token.clone();
        let (go_on, resumed) = oneshot::channel();
        let (report, was_cancelled) = mpsc::channel();

        let op = Op::start(pool.handle().unwrap(), Start::Inline, stop, async move {
            resumed.await.unwrap();
            report.send(token.is_cancelled()).unwrap();
        });
        if is_detached {
            op.detach();
        } else {
            drop(op);
        }

        go_on.send(()).unwrap();
        assert_eq!(was_cancelled.recv().unwrap(), !is_detached);
    }
}
