//! An actix-web service that runs a language model while a separate trainer fine-tunes it.
//!
//! One task follows the feed, builds a model of each version and swaps it in whole. A request takes
//! the current model once and keeps it to its end, so it never waits for a swap or sees two
//! versions. The follower outlasts restarts of the trainer and the store by itself.

mod llm;

use std::sync::Arc;

use actix_mesh::{BoxError, Proc};
use actix_rdma::Rdma;
use actix_tensor_store::{Follower, Store, Subscriber};
use actix_web::{App, HttpServer, error, post, web};
use clap::Parser;
use serde::Deserialize;
use tokio::sync::watch;

use crate::llm::{Answer, Llm, Spec};

/// Answers questions with the latest weights that a trainer has published.
#[derive(Parser)]
struct Args {
    /// Where the store is, or will be.
    #[arg(long, value_name = "HOST:PORT", default_value = "127.0.0.1:7000")]
    store: String,
    /// Where to serve HTTP.
    #[arg(long, value_name = "HOST:PORT", default_value = "127.0.0.1:8080")]
    listen: String,
    /// The hub name or folder that has config.json and tokenizer.json.
    #[arg(long, default_value = "HuggingFaceTB/SmolLM2-135M-Instruct")]
    model: String,
}

/// `None` until the first version has arrived.
type Current = watch::Sender<Option<Arc<Llm>>>;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Question {
    prompt: String,
    max_tokens: Option<usize>,
}

#[post("/chat")]
async fn chat(
    spec: web::Data<Spec>,
    current: web::Data<Current>,
    question: web::Json<Question>,
) -> actix_web::Result<web::Json<Answer>> {
    let Some(llm) = current.borrow().clone() else {
        return Err(error::ErrorServiceUnavailable("no weights yet\n"));
    };

    let max_tokens = question.max_tokens.unwrap_or(64);
    let prompt = spec.encode(&question.prompt, max_tokens);
    let prompt = prompt.map_err(error::ErrorBadRequest)?;

    let answer = web::block(move || llm.answer(&spec, prompt, max_tokens)).await?;
    Ok(web::Json(answer.map_err(error::ErrorInternalServerError)?))
}

/// Swaps in the latest version, again and again. Those that come faster than that are skipped.
async fn follow(follower: Follower, spec: Arc<Spec>, current: &Current) -> Result<(), BoxError> {
    let mut model = follower.latest().await?;

    loop {
        let version = model.version();
        let load = {
            let model = model.clone();
            let spec = spec.clone();
            move || Llm::load(&spec, &model)
        };

        let loaded = web::block(load).await;
        match loaded.unwrap_or_else(|_| Err("candle panicked while loading it".into())) {
            Ok(llm) => {
                current.send_replace(Some(Arc::new(llm)));
                tracing::info!("serving version {version}");
            }
            Err(error) => tracing::warn!("skipping version {version}; check --model: {error}"),
        }

        model = follower.after(&model).await?;
    }
}

#[actix_web::main]
async fn main() -> Result<(), BoxError> {
    let args = Args::parse();
    tracing_subscriber::fmt().init();
    let spec = web::Data::new(Spec::load(&args.model)?);

    let builder = Proc::builder().plugin(Rdma::default());
    let proc = builder.client_of(&args.store).start().await?;
    let feed = Store::of(&proc)?.feed("chat").await?;
    let follower = Subscriber::builder(&feed).follow(&proc).await?;

    let current = web::Data::new(Current::new(None));
    let app = {
        let spec = spec.clone();
        let current = current.clone();
        move || {
            App::new()
                .app_data(spec.clone())
                .app_data(current.clone())
                .service(chat)
        }
    };
    let server = HttpServer::new(app).bind(&args.listen)?;
    tracing::info!("listening at http://{}/chat", server.addrs()[0]);

    // actix-web handles Ctrl-C and SIGTERM.
    tokio::select! {
        served = server.run() => served?,
        followed = follow(follower, spec.into_inner(), &current) => followed?,
    }

    proc.stop().await;
    Ok(())
}
