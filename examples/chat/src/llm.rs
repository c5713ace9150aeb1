//! candle's Llama, with weights from a feed.

use std::{collections::HashMap, fs, path::Path};

use actix_mesh::BoxError;
use actix_tensor_store::{Dtype, Model, bf16};
use candle_core::{DType, Device, Tensor};
use candle_nn::{VarBuilder, ops::log_softmax};
use candle_transformers::models::llama::{Cache, Config, Llama, LlamaConfig};
use hf_hub::api::sync::ApiBuilder;
use serde::Serialize;
use tokenizers::Tokenizer;

/// The most tokens in a prompt and its answer. Attention's memory grows with the square of it.
const CONTEXT: usize = 1024;
const SYSTEM: &str = "You are a helpful AI assistant named SmolLM, trained by Hugging Face";
const END_OF_TURN: &str = "<|im_end|>";

/// What all versions share.
pub struct Spec {
    config: Config,
    tokenizer: Tokenizer,
}

impl Spec {
    /// `model` is a folder, or else a name on the hub. No weights are read.
    pub fn load(model: &str) -> Result<Self, BoxError> {
        let read = |file| read(model, file).map_err(|e| format!("no {file} for {model}: {e}"));

        // transformers 5 saves this where candle doesn't look, and candle would assume a default.
        let mut config: serde_json::Value = serde_json::from_slice(&read("config.json")?)?;
        if let Some(theta) = config.pointer("/rope_parameters/rope_theta") {
            config["rope_theta"] = theta.clone();
        }

        let mut config = serde_json::from_value::<LlamaConfig>(config)?.into_config(false);
        config.max_position_embeddings = config.max_position_embeddings.min(CONTEXT);

        let tokenizer = Tokenizer::from_bytes(read("tokenizer.json")?)?;
        Ok(Self { config, tokenizer })
    }

    /// Puts a question in SmolLM2's chat template, and checks that there is room for the answer.
    pub fn encode(&self, question: &str, max_tokens: usize) -> Result<Vec<u32>, BoxError> {
        let text = format!(
            "<|im_start|>system\n{SYSTEM}{END_OF_TURN}\n\
             <|im_start|>user\n{question}{END_OF_TURN}\n\
             <|im_start|>assistant\n"
        );
        let tokens = self.tokenizer.encode(text, false)?.get_ids().to_vec();

        let limit = self.config.max_position_embeddings;
        if tokens.len().saturating_add(max_tokens) > limit {
            return Err(format!("the prompt and max_tokens exceed {limit} tokens\n").into());
        }
        Ok(tokens)
    }
}

fn read(model: &str, file: &str) -> Result<Vec<u8>, BoxError> {
    if Path::new(model).is_dir() {
        return Ok(fs::read(Path::new(model).join(file))?);
    }

    let hub = ApiBuilder::from_env().build()?;
    Ok(fs::read(hub.model(model.to_owned()).get(file)?)?)
}

#[derive(Serialize)]
pub struct Answer {
    version: u64,
    text: String,
    tokens: Vec<u32>,
    /// The sum over `tokens`.
    logprob: f32,
}

/// One version, ready to run.
pub struct Llm {
    version: u64,
    llama: Llama,
}

impl Llm {
    pub fn load(spec: &Spec, model: &Model) -> Result<Self, BoxError> {
        let mut tensors = HashMap::new();
        for name in model.names() {
            if name == "lm_head.weight" && spec.config.tie_word_embeddings {
                continue;
            }

            // `slice` only lends the follower's memory, but a candle tensor must own its own. So
            // `from_slice` copies each weight, once a version, and `to_dtype` copies bf16 again.
            let shape = model.shape(name)?;
            let tensor = match model.dtype(name)? {
                Dtype::BF16 => Tensor::from_slice(model.slice::<bf16>(name)?, shape, &Device::Cpu),
                _ => Tensor::from_slice(model.slice::<f32>(name)?, shape, &Device::Cpu),
            };
            tensors.insert(name.to_owned(), tensor?.to_dtype(DType::F32)?);
        }

        let weights = VarBuilder::from_tensors(tensors, DType::F32, &Device::Cpu);
        Ok(Self {
            version: model.version(),
            llama: Llama::load(weights, &spec.config)?,
        })
    }

    /// Decodes greedily. It blocks.
    pub fn answer(
        &self,
        spec: &Spec,
        prompt: Vec<u32>,
        max_tokens: usize,
    ) -> Result<Answer, BoxError> {
        let end = spec.tokenizer.token_to_id(END_OF_TURN);
        let mut cache = Cache::new(true, DType::F32, &spec.config, &Device::Cpu)?;
        let mut input = prompt;
        let mut position = 0;
        let mut tokens = Vec::new();
        let mut logprob = 0.0;

        while tokens.len() < max_tokens {
            let batch = Tensor::new(input.as_slice(), &Device::Cpu)?.unsqueeze(0)?;
            let logits = self.llama.forward(&batch, position, &mut cache)?;
            let logprobs = log_softmax(&logits.squeeze(0)?, 0)?;

            let token = logprobs.argmax(0)?.to_scalar::<u32>()?;
            logprob += logprobs.get(token as usize)?.to_scalar::<f32>()?;
            tokens.push(token);
            if Some(token) == end {
                break;
            }

            position += input.len();
            input = vec![token];
        }

        Ok(Answer {
            version: self.version,
            text: spec.tokenizer.decode(&tokens, true)?,
            tokens,
            logprob,
        })
    }
}
