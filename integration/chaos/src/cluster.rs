//! The workers, as the run's own proc starts them and hears from them.

use std::time::{Duration, Instant};

use actix_mesh::{BoxError, Proc, ProcId, ProcMesh, RemoteAddr, Request};
use actix_mesh_integration::process::{PATIENCE, Process};
use actix_rdma::{Rdma, Stats, Transport};
use futures_util::future::try_join_all;
use serde::de::DeserializeOwned;

use crate::{
    checker::Checker,
    history::RANKS,
    options::Options,
    puts::Puts,
    worker::{Debrief, Fixtures, Gate, Retire, Settle, Setup, StartDaemon, Worker},
};

/// Each worker gets one of these at random.
const CHUNK_SIZES: [&str; 3] = ["64KiB", "1MiB", "4MiB"];
/// In the guest: one end of both links, the other end of both, and one port alone.
const DEVICES: [&str; 3] = ["rxe0,rxe2", "rxe1,rxe3", "rxe1"];
/// At the host's pace, the workers would leave the guest's emulated processor no time for faults.
const GUEST_SLOWNESS: u32 = 80;

/// One worker, and the proc that it runs on.
#[derive(Clone)]
pub struct Member {
    pub id: ProcId,
    pub procs: ProcMesh,
    pub worker: RemoteAddr<Worker>,
    pub gate: RemoteAddr<Gate>,
    pub process: Process,
    /// A process that the worker's proc started, and that must end with it.
    pub daemon: Process,
    pub fixtures: Fixtures,
}

pub struct Cluster {
    pub options: Options,
    pub proc: Proc,
    /// By rank.
    pub members: Vec<Member>,
    pub checker: Checker,
    pub puts: Puts,
    pub random: fastrand::Rng,
    /// How many workers there have been.
    started: usize,
}

/// Waits for answers that must come, or else says which promise is broken.
pub async fn expect<R: DeserializeOwned + 'static>(
    otherwise: &str,
    requests: impl IntoIterator<Item = Request<R>>,
) -> Result<Vec<R>, BoxError> {
    let answers = requests
        .into_iter()
        .map(|request| request.timeout(PATIENCE));

    match try_join_all(answers).await {
        Ok(answers) => Ok(answers),
        Err(error) => Err(format!("{otherwise}: {error}").into()),
    }
}

impl Cluster {
    pub async fn start(options: Options) -> Result<Self, BoxError> {
        let liveness = Duration::from_secs(options.liveness);
        let mut builder = Proc::builder()
            .liveness(liveness)
            .stop_timeout(PATIENCE / 2)
            .plugin(Rdma::default());
        if options.tls {
            builder = builder.tls(true);
        }
        let proc = builder.actor::<Worker>().actor::<Gate>().start().await?;

        let mut cluster = Self {
            puts: Puts::start(&proc).await?,
            proc,
            members: Vec::new(),
            checker: Checker::new(liveness, options.guest),
            random: fastrand::Rng::with_seed(options.seed),
            started: 0,
            options,
        };
        for _ in 0..RANKS {
            let member = cluster.spawn().await?;
            cluster.members.push(member);
        }

        cluster.land_a_put().await?;
        Ok(cluster)
    }

    pub fn workers(&self) -> Vec<RemoteAddr<Worker>> {
        self.members
            .iter()
            .map(|member| member.worker.clone())
            .collect()
    }

    pub async fn land_a_put(&mut self) -> Result<(), BoxError> {
        self.puts.land_one(&self.workers(), &mut self.checker).await
    }

    /// The factor by which pauses and short deadlines are stretched.
    pub fn slowness(&self) -> u32 {
        if self.options.guest {
            GUEST_SLOWNESS
        } else {
            1
        }
    }

    /// Starts a worker. The others don't know of it until it is in `members`, and the histories
    /// have been checked once more.
    pub async fn spawn(&mut self) -> Result<Member, BoxError> {
        let (procs, transports) = self.spawn_proc().await?;

        // Each watched region keeps its registrations, and a soak would count them as the
        // library's.
        let most_watched = if self.options.soak.is_some() { 2 } else { 48 };
        let setup = Setup {
            seed: self.random.u64(..1 << 60),
            slowness: self.slowness(),
            most_watched,
        };
        let worker: RemoteAddr<Worker> = procs.spawn("worker", &setup).at_rank(0).await?;
        let id = worker.id().proc();

        let gate: RemoteAddr<Gate> = procs.spawn("gate", &()).at_rank(0).await?;
        let daemon = gate.send(StartDaemon).timeout(PATIENCE).await??;

        let report = worker.send(Debrief(Vec::new())).timeout(PATIENCE).await?;
        self.checker.admit(id, transports);
        self.checker.check(id, &report.events);

        Ok(Member {
            id,
            procs,
            worker,
            gate,
            process: report.process,
            daemon,
            fixtures: report.fixtures,
        })
    }

    /// Starts a proc with the next settings in turn, and gives it with the transports that it has.
    async fn spawn_proc(&mut self) -> Result<(ProcMesh, Vec<Transport>), BoxError> {
        let lists = self.options.transport_lists();
        let list = lists[self.started % lists.len()];
        let transports = list.split(',').map(str::parse).collect::<Result<_, _>>()?;
        let chunk_size = CHUNK_SIZES[self.random.usize(..CHUNK_SIZES.len())];

        let mut spawn = self
            .proc
            .spawn([("workers", 1)])
            .env("ACTIX_RDMA_TRANSPORTS", list)
            .env("ACTIX_RDMA_CHUNK_SIZE", chunk_size);

        if self.options.guest {
            spawn = spawn.env("ACTIX_RDMA_DEVICES", DEVICES[self.started % DEVICES.len()]);

            // The emulator runs string instructions a byte at a time.
            let no_string_copies = "glibc.cpu.x86_rep_movsb_threshold=0x40000000";
            spawn = spawn.env("GLIBC_TUNABLES", no_string_copies);
        }
        if self.options.soak.is_some() {
            // Otherwise glibc keeps the workers' large freed buffers in its arenas, and their creep
            // would hide a leak.
            spawn = spawn.env("MALLOC_MMAP_THRESHOLD_", "65536");
        }

        self.started += 1;
        Ok((spawn.await?, transports))
    }

    /// Tells each worker of the others, and checks what it has seen. It fails at the first
    /// violations, and otherwise gives the workers' statistics.
    pub async fn check_histories(&mut self) -> Result<Vec<Stats>, BoxError> {
        let workers = self.workers();
        let debriefs = workers
            .iter()
            .map(|worker| worker.send(Debrief(workers.clone())));
        let reports = expect("a worker that should be well doesn't answer", debriefs).await?;

        for (report, member) in reports.iter().zip(&self.members) {
            self.checker.check(member.id, &report.events);
        }

        let violations = &self.checker.violations;
        if !violations.is_empty() {
            let first_few = &violations[..violations.len().min(5)];
            return Err(first_few.join("\n").into());
        }
        Ok(reports.into_iter().map(|report| report.stats).collect())
    }

    /// Waits until all that these workers have under way has ended.
    pub async fn settle(&self, members: &[Member]) -> Result<(), BoxError> {
        let settles = members.iter().map(|member| member.worker.send(Settle));
        expect("M2 or R5 is broken: a call or an op never ended", settles).await?;
        Ok(())
    }

    /// Has the workers drop all that they hold, after which the library must hold nothing for them.
    pub async fn retire(&self) -> Result<(), BoxError> {
        let start = Instant::now();

        loop {
            let retirements = self.members.iter().map(|member| member.worker.send(Retire));

            let mut held = Vec::new();
            for stats in expect("a worker doesn't retire", retirements).await? {
                let stats = stats?;
                held.push([stats.exposures, stats.registrations, stats.allocated]);
            }

            if held.iter().all(|held| *held == [0; 3]) {
                println!("no exposure, registration or allocated byte is left");
                return Ok(());
            }
            if start.elapsed() > PATIENCE {
                let leak = "a leak: [exposures, registrations, allocated bytes]";
                return Err(format!("{leak} stay at {held:?}").into());
            }

            tokio::time::sleep(Duration::from_millis(20) * self.slowness()).await;
        }
    }
}
