//! Learns how many tokens each model makes of text, from the counts in its replies.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;
use std::sync::Arc;

use crate::openai::{Basis, Prompt};

/// From 32 bytes a token to half a byte. A count outside this is not of the prompt that was sent.
pub const BELIEVABLE: RangeInclusive<f32> = 0.125..=8.0;
/// The weight that earlier prompts keep at each reply.
const MEMORY: f32 = 0.95;
/// Only a name that an engine has served gets here, but adapters come and go.
const MOST_MODELS: usize = 4096;

#[derive(Debug, Default)]
struct TokenSums {
    counted: f32,
    nominal: f32,
}

#[derive(Debug, Default)]
pub struct TokenScales {
    models: BTreeMap<Option<Arc<str>>, TokenSums>,
}

/// The engine's tokens to one of the prompt's nominal tokens.
pub fn scale_of(prompt: &Prompt, counted: u64) -> Option<f32> {
    Some(counted as f32 / prompt.nominal_tokens as f32).filter(|x| BELIEVABLE.contains(x))
}

impl TokenScales {
    pub fn get(&self, model: &Option<Arc<str>>) -> f32 {
        self.models.get(model).map_or(1.0, |totals| totals.counted / totals.nominal)
    }

    pub fn record(&mut self, model: &Option<Arc<str>>, prompt: &Prompt, counted: u64) {
        let is_telling = prompt.basis == Basis::Text && scale_of(prompt, counted).is_some();
        if !is_telling {
            return;
        }
        if self.models.len() >= MOST_MODELS && !self.models.contains_key(model) {
            self.models.pop_first();
        }
        let totals = self.models.entry(model.clone()).or_default();
        totals.counted = MEMORY * totals.counted + counted as f32;
        totals.nominal = MEMORY * totals.nominal + prompt.nominal_tokens as f32;
    }
}
