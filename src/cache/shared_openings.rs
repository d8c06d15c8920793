//! Counts the tokens that requests on one decode have in common, which the engine holds only once.

use std::collections::HashMap;
use std::collections::hash_map::Entry;

use super::landmarks::landmarks;
use crate::openai::Prompt;

/// The part of a prompt from one landmark to the next.
#[derive(Debug)]
struct Section {
    tokens: u64,
    requests: u32,
}

#[derive(Debug, Default)]
pub struct SharedOpenings {
    /// By the hash of their last block. Each goes with its last request.
    sections: HashMap<u64, Section>,
    repeated_tokens: u64,
}

fn section_ends(prompt: &Prompt, beyond: usize, fewest: usize) -> impl Iterator<Item = usize> {
    landmarks(prompt.blocks.len()).take_while(move |end| *end > beyond && *end >= fewest)
}

impl SharedOpenings {
    /// How many tokens a sum over the requests counts more than once.
    pub fn repeated_tokens(&self) -> u64 {
        self.repeated_tokens
    }

    /// Counts a prompt from block `beyond` on, in sections that end at block `fewest` or later.
    pub fn add(&mut self, prompt: &Prompt, beyond: usize, fewest: usize) {
        let starts = section_ends(prompt, beyond, fewest).skip(1).chain([beyond]);
        for (end, start) in section_ends(prompt, beyond, fewest).zip(starts) {
            let tokens = prompt.tokens_in(end) - prompt.tokens_in(start);
            let key = prompt.blocks[end - 1];
            let section = self.sections.entry(key).or_insert(Section { tokens, requests: 0 });
            self.repeated_tokens += if section.requests > 0 { section.tokens } else { 0 };
            section.requests += 1;
        }
    }

    /// Undoes `add`, given the same blocks.
    pub fn remove(&mut self, prompt: &Prompt, beyond: usize, fewest: usize) {
        for end in section_ends(prompt, beyond, fewest) {
            match self.sections.entry(prompt.blocks[end - 1]) {
                Entry::Occupied(section) if section.get().requests == 1 => drop(section.remove()),
                Entry::Occupied(mut section) => {
                    section.get_mut().requests -= 1;
                    self.repeated_tokens -= section.get().tokens;
                }
                Entry::Vacant(_) => {}
            }
        }
    }
}
