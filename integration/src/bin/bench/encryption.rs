//! What TLS costs, beside the same work in the clear.

use std::slice;

use actix_mesh::BoxError;
use actix_mesh_integration::{
    data::Kind,
    rig::{Rig, Setup},
};
use actix_rdma::{Handle, Region, Transport};

use crate::{
    messages,
    report::{ROUNDS, Report, Samples},
    setup::{check, program_on, row},
};

const SIZE: usize = 1 << 30;

async fn rig(tls: bool) -> Rig {
    let builder = program_on(Transport::Tcp).tls(tls);
    Rig::start_with(Setup::new(Transport::Tcp, Kind::Foreign), builder).await
}

/// One rig's memory and times.
struct Side<'a> {
    rig: &'a Rig,
    remote: Handle,
    local: Region,
    samples: Samples,
}

/// Times `case`, which is "read" or "write", on the plain rig and the encrypted one in turn.
async fn transfer(report: &Report, rigs: &[Rig; 2], case: &str) -> Result<(), BoxError> {
    let mut sides = Vec::new();

    for rig in rigs {
        sides.push(Side {
            rig,
            remote: rig.expose(SIZE, 1, true).await,
            local: rig.local(SIZE, 2),
            samples: Samples::default(),
        });
    }

    for _ in 0..ROUNDS {
        for side in &mut sides {
            let once = async || {
                let transfer = match case {
                    "read" => side.rig.rdma.read(&side.remote, side.local.clone()),
                    _ => side.rig.rdma.write(&side.remote, side.local.clone()),
                };
                transfer.await.expect("the owner lives");
            };
            side.samples.round(once).await;
        }
    }

    for side in &sides {
        check(
            side.rig,
            slice::from_ref(&side.remote),
            slice::from_ref(&side.local),
        )
        .await?;
    }

    let plain = &sides[0].samples;
    let encrypted = &sides[1].samples;
    report.print(row(case, &rigs[0], SIZE, plain));
    report.print(row(&format!("{case}_tls"), &rigs[1], SIZE, encrypted).against(case, plain));
    Ok(())
}

pub async fn beside_plain(report: &Report) -> Result<(), BoxError> {
    let rigs = [rig(false).await, rig(true).await];

    transfer(report, &rigs, "read").await?;
    transfer(report, &rigs, "write").await?;
    messages::compare(report, &rigs[0], &rigs[1], "tls").await;

    for rig in rigs {
        rig.proc.stop().await;
    }
    Ok(())
}
