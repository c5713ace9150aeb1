//! What each op of a warm batch on verbs costs the processor. In the guest:
//!
//! ```sh
//! integration/softroce/with-softroce \
//!     env ACTIX_RDMA_DEVICES=rxe0 ACTIX_TEST_OWNER_DEVICES=rxe1 \
//!     target/release/bench verbs_allocations verbs_instructions
//! ```

use std::thread;

use actix_mesh::BoxError;
use actix_mesh_integration::{
    data::Kind,
    process::PATIENCE,
    rig::{Rig, Setup},
};
use actix_rdma::{Batch, Transport};
use futures_util::FutureExt;

use crate::{
    allocations,
    report::{ROUNDS, Report, Row},
    setup::{Tensors, rig},
    steps,
};

const TENSOR_BYTES: usize = 256;

pub async fn verbs_rig() -> Result<Rig, BoxError> {
    if !actix_rdma::ibverbs_supported() {
        let cure = "integration/softroce/with-softroce gives it one";
        return Err(format!("this case needs an RDMA device; {cure}").into());
    }
    Ok(rig(Setup::new(Transport::Verbs, Kind::Allocated)).await)
}

/// What two warm runs of one batch cost.
struct Costs {
    /// The first, which lays the batch out.
    laying_out: usize,
    /// The second, which reuses that.
    reusing: usize,
}

/// Prints what a warm batch of one op costs, and what each further op adds. Each op has its own
/// memory at both ends.
async fn print_costs(
    report: &Report,
    case: &str,
    ops: usize,
    count: impl AsyncFn(&Rig, &Batch) -> Result<usize, BoxError>,
) -> Result<(), BoxError> {
    let rig = verbs_rig().await?;

    for (op, writable) in [("read", true), ("read", false), ("write", true)] {
        let measure = async |ops: usize| -> Result<Costs, BoxError> {
            let tensors = Tensors::plan(&rig, &vec![TENSOR_BYTES; ops], op, writable).await?;
            rig.rdma.run(&tensors.batch).timeout(PATIENCE).await?;

            let laying_out = count(&rig, &tensors.batch).await?;
            let reusing = count(&rig, &tensors.batch).await?;
            tensors.check(&rig).await?;
            Ok(Costs {
                laying_out,
                reusing,
            })
        };
        let one = measure(1).await?;
        let many = measure(ops).await?;

        let per_op = |many: usize, one: usize| {
            let exact = (many as f64 - one as f64) / (ops - 1) as f64;
            (exact * 100.0).round() / 100.0
        };
        let row = Row::new(case, "verbs", TENSOR_BYTES)
            .with("op", op)
            .with("writable", writable)
            .with("ops", ops)
            .with("batch_of_one", one.reusing)
            .with("per_batch", many.reusing)
            .with("per_op", per_op(many.reusing, one.reusing))
            .with("per_op_laying_out", per_op(many.laying_out, one.laying_out));
        report.print(row);
    }

    rig.proc.stop().await;
    Ok(())
}

/// Counts the allocations of all this process's threads. Each time that a run sleeps, its waking
/// takes one more.
pub async fn count_allocations(report: &Report) -> Result<(), BoxError> {
    print_costs(report, "verbs_allocations", 2048, async |rig, batch| {
        allocations::begin();
        rig.rdma.run(batch).await?;
        Ok(allocations::end())
    })
    .await
}

/// Counts user-space instructions: ours and the provider's. Counting is so slow that the device is
/// hardly waited for.
pub fn count_instructions(report: &Report) -> Result<(), BoxError> {
    let counting = || {
        let costs = print_costs(report, "verbs_instructions", 65, instructions_of_one_run);
        actix::System::new().block_on(costs)
    };

    thread::scope(|scope| scope.spawn(counting).join().expect("it didn't panic"))
}

async fn instructions_of_one_run(rig: &Rig, batch: &Batch) -> Result<usize, BoxError> {
    for _ in 0..ROUNDS {
        let mut running = None;
        let mut ended = None;
        let total = steps::count(|| {
            ended = running.insert(rig.rdma.run(batch).start()).now_or_never();
        })?;

        // Only a run that ended at once has taken all its steps on this thread.
        if let Some(ended) = ended {
            ended?;
            return Ok(total);
        }
        running.expect("it was started").await?;
    }

    Err("the device was too slow for any run to end without sleeping".into())
}
