//! Deltas save bytes where they apply, and give the same bits as a full pull.

use actix_mesh_integration::weights::{
    Model, checksums,
    member::{Change, Checksums, Mode, Train},
    perturb,
};
use actix_rdma::Transport;
use actix_tensor_store::{Dtype, Publisher, Subscriber};

use crate::{Home, UNTRAINED, bytes, dict};

pub async fn only_sparse_steps_from_the_right_base_are_deltas(home: &Home, transport: Transport) {
    let model = Model::new([3_000_000, 600_000, 0, 2, 10_000]);
    let trainer = home.trainer(&model, Mode::Deltas).await;
    let dest = model.at(&home.rdma, UNTRAINED);
    let subscriber = home.subscriber(&dest).await;

    // Gives the percentage of the model that crossed the link.
    let sync = async |change, times| {
        trainer
            .send(Train { change, times })
            .await
            .unwrap()
            .unwrap();
        let before = home.rdma.stats().transport(transport).bytes;
        let pulled = subscriber.pull().await.unwrap();

        assert_eq!(checksums(&dest), trainer.send(Checksums {}).await.unwrap());
        assert_eq!(
            home.rdma.stats().transport(transport).bytes - before,
            pulled.bytes() as u64
        );
        assert_eq!(pulled.is_delta(), pulled.bytes() < model.bytes());
        100.0 * pulled.bytes() as f64 / model.bytes() as f64
    };

    assert_eq!(sync(Change::Percent(2), 1).await, 100.0, "it has no base");
    for _ in 0..3 {
        assert!((2.0..5.0).contains(&sync(Change::Percent(2), 1).await));
    }
    assert_eq!(sync(Change::Nothing, 1).await, 0.0);
    assert_eq!(
        sync(Change::Percent(2), 2).await,
        100.0,
        "it has another base"
    );
    assert_eq!(sync(Change::Step, 1).await, 100.0, "the change is dense");

    perturb(&dest, 1, 0);
    assert_eq!(
        sync(Change::Percent(2), 1).await,
        100.0,
        "its owner has changed the base"
    );
    assert!(sync(Change::Percent(2), 1).await < 5.0);
}

#[actix::test]
async fn two_percent_of_the_elements_take_under_five_percent_of_the_bytes() {
    only_sparse_steps_from_the_right_base_are_deltas(
        &Home::on(Transport::Tcp).await,
        Transport::Tcp,
    )
    .await;
}

#[actix::test]
async fn deltas_give_the_same_bits_as_a_full_pull_through_a_cast_on_either_side() {
    let home = Home::start().await;
    let source = dict([("w", &home.random(Dtype::F32, &[300, 1000], 1))]);
    for at_publisher in [false, true] {
        let builder = Publisher::builder(&home.feed).deltas(true);
        let builder = if at_publisher {
            builder.cast(Dtype::BF16)
        } else {
            builder
        };
        let publisher = builder.start(&home.proc, &source).await.unwrap();
        let [patched, fresh] = [2, 3].map(|seed| home.random(Dtype::BF16, &[300, 1000], seed));

        let subscribe = async |dest| {
            Subscriber::builder(&home.feed)
                .cast(true)
                .start(&home.proc, &dict([("w", dest)]))
                .await
        };
        let subscriber = subscribe(&patched).await.unwrap();
        subscriber.pull().await.unwrap();

        perturb(&source, 2, 4);
        publisher.publish().await.unwrap();
        assert!(subscriber.pull().await.unwrap().is_delta());
        assert!(
            !subscribe(&fresh)
                .await
                .unwrap()
                .pull()
                .await
                .unwrap()
                .is_delta()
        );
        assert!(bytes(&patched) == bytes(&fresh));
    }
}
