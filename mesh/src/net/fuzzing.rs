//! The handshake against any bytes. `integration/fuzz` picks them; the test here takes seeded ones.

use std::{net::Shutdown, time::Duration};

use socket2::{Domain, Socket, Type};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::{
    Credentials, Secret, Stream, Terms, TlsPolicy,
    handshake::{Answer, Hello, MAGIC, PREAMBLE, VERSION, Welcome},
    side::Side,
};
use crate::{Rejection, codec};

fn credentials(secret: &str) -> Credentials {
    let id = "127.0.0.1:258#7".parse().unwrap();
    Credentials::new(
        id,
        Secret::new(secret),
        Duration::from_secs(30),
        TlsPolicy::Off,
    )
}

fn welcome(credentials: &Credentials) -> Answer {
    Ok(Welcome {
        id: credentials.id(),
        liveness: credentials.liveness,
        terms: Terms::default(),
    })
}

fn pair() -> (Stream, Stream) {
    let (near, far) = Socket::pair(Domain::UNIX, Type::STREAM, None).unwrap();
    (Stream::new(near).unwrap(), Stream::new(far).unwrap())
}

/// Without the secret nothing gets in, at either end, and nothing signed comes back.
async fn from_a_stranger(bytes: &[u8], side: Side) {
    let us = credentials("ours");
    let (ours, mut theirs) = pair();
    theirs.write_all(bytes).await.unwrap();
    theirs.socket().shutdown(Shutdown::Write).unwrap();

    if side == Side::Accepting {
        assert!(
            us.accept(ours, |_, _, _| panic!(
                "a stranger was put up for admission"
            ))
            .await
            .is_err()
        );
    } else if let Ok((mut ours, transcript)) = us.open(ours, side).await {
        assert!(
            us.receive::<Answer>(&mut ours, Side::Accepting, &transcript)
                .await
                .is_err()
        );
    }

    let mut heard = Vec::new();
    // Closing with bytes unread makes this end in a reset.
    let _ = theirs.read_to_end(&mut heard).await;
    assert!(matches!(heard[PREAMBLE..], [] | [0, 0]));
}

/// Sends any body with a proof, as only a holder of `secret` could.
async fn send_signed(
    secret: &Secret,
    stream: &mut Stream,
    side: Side,
    transcript: &[u8],
    body: &[u8],
) {
    let signed = [&secret.sign(&[side.label(), transcript, body]), body].concat();
    stream
        .write_all(&[&(signed.len() as u16).to_le_bytes()[..], &signed].concat())
        .await
        .unwrap();
}

/// A signed hello gets in exactly if the secret is right, it can be read, and it is for this run.
async fn signed_hello(body: &[u8], secret: &str) {
    let us = credentials("ours");
    let them = credentials(secret);
    let (ours, theirs) = pair();

    let dial = async {
        let (mut stream, transcript) = them.open(theirs, Side::Dialling).await.unwrap();
        send_signed(&them.secret, &mut stream, Side::Dialling, &transcript, body).await;
        them.receive::<Answer>(&mut stream, Side::Accepting, &transcript)
            .await
            .ok()
    };
    let accept = us.accept(ours, |_, _, _| Some(Ok(Terms::default())));
    let (accepted, answer) = tokio::join!(accept, dial);
    let accepted = accepted
        .ok()
        .map(|(caller, purpose)| (caller.id, caller.liveness, purpose));

    let expected = match codec::decode::<Hello>(body)
        .ok()
        .filter(|_| secret == "ours")
    {
        None => (None, None),
        Some(Hello { to: Some(to), .. }) if to.run != us.id().run => {
            (None, Some(Err(Rejection::Replaced)))
        }
        Some(hello) => (
            Some((hello.from, hello.liveness, hello.purpose)),
            Some(welcome(&us)),
        ),
    };
    assert_eq!((accepted, answer), expected);
}

/// An answer is believed only as the accepting side signed it, and it survives being sent again.
async fn signed_answer(body: &[u8], signer: Side) {
    let both = credentials("ours");
    let (ours, theirs) = pair();
    let (ours, theirs) = tokio::join!(
        both.open(ours, Side::Dialling),
        both.open(theirs, Side::Accepting)
    );
    let (mut ours, transcript) = ours.unwrap();
    let (mut theirs, their_transcript) = theirs.unwrap();

    send_signed(&both.secret, &mut theirs, signer, &their_transcript, body).await;
    let answer = both
        .receive::<Answer>(&mut ours, Side::Accepting, &transcript)
        .await
        .ok();
    assert_eq!(
        answer,
        codec::decode(body)
            .ok()
            .filter(|_| signer == Side::Accepting)
    );

    if let Some(answer) = answer {
        assert_eq!(codec::decode(&codec::encode(&answer).unwrap()), Ok(answer));
    }
}

/// Panics if the handshake breaks a promise. The first byte picks who sends the rest, and how.
pub fn handshake(input: &[u8]) {
    let Some((part, bytes)) = input[..input.len().min(1024)].split_first() else {
        return;
    };
    let well_begun = [&MAGIC[..], &VERSION.to_le_bytes(), &[0], bytes].concat();

    let run = async {
        match part % 8 {
            0 => from_a_stranger(bytes, Side::Accepting).await,
            1 => from_a_stranger(&well_begun, Side::Accepting).await,
            2 => from_a_stranger(bytes, Side::Dialling).await,
            3 => from_a_stranger(&well_begun, Side::Dialling).await,
            4 => signed_hello(bytes, "ours").await,
            5 => signed_hello(bytes, "theirs").await,
            6 => signed_answer(bytes, Side::Accepting).await,
            _ => signed_answer(bytes, Side::Dialling).await,
        }
    };
    actix_mesh_runtime::block_on(run).unwrap();
}

#[test]
fn damaged_handshakes_break_no_promise() {
    let credentials = credentials("");
    let hello = codec::encode(&Hello {
        from: credentials.id(),
        to: Some(super::Callee {
            run: 7,
            terms: Terms::default(),
        }),
        purpose: super::Purpose::Link,
        liveness: credentials.liveness,
    })
    .unwrap();
    let answer = codec::encode(&welcome(&credentials)).unwrap();

    let mut random = fastrand::Rng::with_seed(1);
    for _ in 0..1000 {
        let mut input = [
            &[random.u8(..)],
            &**random.choice([&hello, &answer]).unwrap(),
        ]
        .concat();
        for _ in 0..random.usize(..3) {
            let at = random.usize(..input.len());
            input[at] = random.u8(..);
        }
        handshake(&input);
    }
}
