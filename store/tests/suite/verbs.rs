//! A few of the other modules' cases again, with verbs forced.

use actix_mesh_integration::weights::member::Mode;
use actix_rdma::Transport::Verbs;

use crate::{Home, deltas, keyed, keyed_faults, relays, resharding, sync};

#[actix::test]
#[ignore = "needs an RDMA device"]
async fn every_dtype_and_shape_comes_back() {
    keyed::every_dtype_and_shape_comes_back(&Home::on(Verbs).await).await;
}

#[actix::test]
#[ignore = "needs an RDMA device"]
async fn resharding_agrees_with_plain_slicing() {
    let home = Home::on(Verbs).await;
    resharding::store_agrees_with_plain_slicing(&home.store(None).await.0, 0..3).await;
    resharding::sync_agrees_with_plain_slicing(&home, 0..3).await;
}

#[actix::test]
#[ignore = "needs an RDMA device"]
async fn rounds_leak_nothing() {
    keyed_faults::rounds_leak_nothing(&Home::on(Verbs).await, 12, 256 << 10).await;
}

#[actix::test]
#[ignore = "needs an RDMA device"]
async fn each_pull_holds_one_step() {
    sync::each_pull_holds_one_step(&Home::on(Verbs).await, Mode::Snapshots, 10).await;
}

#[actix::test]
#[ignore = "needs an RDMA device"]
async fn deltas_save_bytes() {
    deltas::only_sparse_steps_from_the_right_base_are_deltas(&Home::on(Verbs).await, Verbs).await;
}

#[actix::test]
#[ignore = "needs an RDMA device"]
async fn relays_spare_the_trainer() {
    relays::the_trainer_sends_each_version_once(&Home::on(Verbs).await, 2).await;
}
