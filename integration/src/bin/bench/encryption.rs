//! What TLS costs, beside the same work in the clear.

use actix_mesh::BoxError;
use actix_mesh_integration::{
    data::Kind,
    rig::{Rig, Setup},
};
use actix_rdma::{Rdma, Transport};

use crate::{
    messages, program,
    report::{ROUNDS, Report, Samples},
    transfers::{check, row},
};

const SIZE: usize = 1 << 30;

async fn rig(tls: bool) -> Rig {
    let builder = program(Rdma::default().transports([Transport::Tcp])).tls(tls);
    Rig::start_with(Setup::new(Transport::Tcp, Kind::Foreign), builder).await
}

async fn transfer(report: &Report, rigs: &[Rig; 2], case: &str) -> Result<(), BoxError> {
    let mut sides = Vec::new();
    for rig in rigs {
        let remote = rig.expose(SIZE, 1, true).await;
        sides.push((rig, remote, rig.local(SIZE, 2), Samples::default()));
    }
    for _ in 0..ROUNDS {
        for (rig, remote, local, samples) in &mut sides {
            let once = async || match case {
                "read" => rig.rdma.read(remote, local.clone()).await.map(drop),
                _ => rig.rdma.write(remote, local.clone()).await.map(drop),
            };
            samples
                .round(async || once().await.expect("the owner lives"))
                .await;
        }
    }
    for (rig, remote, local, _) in &sides {
        check(
            rig,
            std::slice::from_ref(remote),
            std::slice::from_ref(local),
        )
        .await?;
    }

    let (plain, encrypted) = (&sides[0].3, &sides[1].3);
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
