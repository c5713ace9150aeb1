//! The tensor store and weight sync, with tensors on a device.

use actix_mesh::Proc;
use actix_mesh_integration::data::random;
use actix_rdma::{Rdma, Transport, cuda::DeviceBuffer};
use actix_tensor_store::{Dtype, Feed, Publisher, StateDict, Store, Subscriber, Tensor};
use cudarc::driver::{CudaContext, result};

use super::stand_in;

const ROWS: usize = 600;
const COLUMNS: usize = 512;

async fn two_procs(transport: Transport) -> (Proc, Proc) {
    let builder = Proc::builder()
        .secret("shared by two procs")
        .plugin(Rdma::default().transports([transport]));
    (
        builder.clone().start().await.unwrap(),
        builder.start().await.unwrap(),
    )
}

fn on_gpu(gpu: u32, dtype: Dtype, shape: &[usize]) -> Tensor {
    let len = shape.iter().product::<usize>() * dtype.bitsize() / 8;
    Tensor::new(DeviceBuffer::zeroed(gpu, len).unwrap(), dtype, shape).unwrap()
}

/// The right half of each row.
fn right_half(bytes: &[u8]) -> Vec<u8> {
    bytes
        .chunks(bytes.len() / ROWS / 2)
        .skip(1)
        .step_by(2)
        .flatten()
        .copied()
        .collect()
}

fn dict(tensor: &Tensor) -> StateDict {
    StateDict::from([("w".into(), tensor.clone())])
}

/// Changes the tensor as a kernel would: the stand-in does it only once something waits for the
/// default stream.
fn queue_upload(tensor: &Tensor, bytes: &[u8]) {
    assert_eq!(bytes.len(), tensor.region().len());
    let stream = CudaContext::new(0).unwrap().default_stream();
    // SAFETY: the lengths match, and the tensor outlives the copy.
    unsafe {
        result::memcpy_htod_async(tensor.region().as_ptr() as u64, bytes, stream.cu_stream())
    }
    .unwrap();
}

#[actix::test]
async fn the_store_takes_and_fills_device_tensors() {
    let Some(_) = stand_in("") else { return };

    let (home, other) = two_procs(Transport::Shm).await;
    let store = Store::start(&home, "store").await.unwrap();
    store.add_volume(None).await.unwrap();
    let store = Store::connect(&other, &store.id()).unwrap();

    let source = on_gpu(0, Dtype::U16, &[ROWS, COLUMNS]);
    let bytes = random(ROWS * COLUMNS * 2, 1);
    queue_upload(&source, &bytes);
    store.put("w", source).await.unwrap();

    let whole = on_gpu(1, Dtype::U16, &[ROWS, COLUMNS]);
    let half = on_gpu(1, Dtype::U16, &[ROWS, COLUMNS / 2])
        .shard_of(&[ROWS, COLUMNS], &[0, COLUMNS / 2])
        .unwrap();
    for (destination, expected) in [(whole, bytes.clone()), (half, right_half(&bytes))] {
        store.get_into("w", &destination).await.unwrap();
        assert!(destination.to_vec().unwrap() == expected);
    }
}

#[actix::test]
async fn a_direct_sync_waits_for_the_trainers_stream_and_reshards() {
    let Some(_) = stand_in("") else { return };

    for transport in [Transport::Shm, Transport::Tcp] {
        let (trainer, generator) = two_procs(transport).await;
        let weight = on_gpu(0, Dtype::F32, &[ROWS, COLUMNS]);
        let feed = Feed::start(&trainer, "policy").await.unwrap();
        let publisher = Publisher::builder(&feed)
            .direct()
            .start(&trainer, &dict(&weight))
            .await
            .unwrap();
        let half = on_gpu(1, Dtype::F32, &[ROWS, COLUMNS / 2])
            .shard_of(&[ROWS, COLUMNS], &[0, COLUMNS / 2])
            .unwrap();
        let subscriber = Subscriber::builder(&feed)
            .start(&generator, &dict(&half))
            .await
            .unwrap();

        for version in 1..=2 {
            let update = publisher.update().unwrap();
            let bytes = random(weight.byte_len(), version);
            queue_upload(&weight, &bytes);
            update.commit().await.unwrap();
            assert_eq!(subscriber.pull().await.unwrap().version(), version);
            assert!(
                half.to_vec().unwrap() == right_half(&bytes),
                "version {version} over {transport}"
            );
        }
    }
}

#[actix::test]
async fn casts_and_deltas_go_from_device_to_device() {
    let Some(_) = stand_in("") else { return };

    let (trainer, generator) = two_procs(Transport::Tcp).await;
    // Small integers, which bf16 holds exactly as the upper half of an f32.
    let mut values: Vec<f32> = random(ROWS * COLUMNS, 1)
        .into_iter()
        .map(f32::from)
        .collect();
    let bytes_from = |values: &[f32], first: usize| -> Vec<u8> {
        values
            .iter()
            .flat_map(|value| value.to_le_bytes().into_iter().skip(first))
            .collect()
    };
    let weight = on_gpu(0, Dtype::F32, &[ROWS, COLUMNS]);
    let feed = Feed::start(&trainer, "policy").await.unwrap();
    queue_upload(&weight, &bytes_from(&values, 0));
    let publisher = Publisher::builder(&feed)
        .snapshots(2)
        .cast(Dtype::BF16)
        .deltas(true);
    let publisher = publisher.start(&trainer, &dict(&weight)).await.unwrap();
    let copy = on_gpu(1, Dtype::BF16, &[ROWS, COLUMNS]);
    let subscriber = Subscriber::builder(&feed)
        .start(&generator, &dict(&copy))
        .await
        .unwrap();

    for version in 0..3 {
        let pulled = subscriber.pull().await.unwrap();
        assert_eq!(
            (pulled.version(), pulled.is_delta()),
            (version, version > 0)
        );
        assert!(
            copy.to_vec().unwrap() == bytes_from(&values, 2),
            "version {version}"
        );

        for value in values.iter_mut().step_by(101) {
            *value = -*value;
        }

        queue_upload(&weight, &bytes_from(&values, 0));
        publisher.publish().await.unwrap();
    }
}
