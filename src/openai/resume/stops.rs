//! Stop strings, matched as vLLM matches them.
//!
//! An engine searches only its own output, so it would miss a stop that straddles the cut. A
//! continuation is therefore sent no stops, and the proxy matches them from the cut on.

/// These bound the work for each token, and the text that is kept.
const MOST_STOPS: usize = 64;
pub const LONGEST_STOP_BYTES: usize = 256;

#[derive(Debug, Default)]
pub struct Stops {
    strings: Vec<String>,
    are_shown: bool,
    /// The characters that are kept from the client, as they could begin a stop.
    pub held_chars: usize,
}

/// Where the last `count` characters begin, or 0 if there are fewer.
pub fn start_of_last(text: &str, count: usize) -> usize {
    text.char_indices().rev().take(count).last().map_or(text.len(), |(at, _)| at)
}

impl Stops {
    /// `None` if they are malformed, too many or too long.
    pub fn read(raw: Option<&[u8]>, are_shown: bool) -> Option<Self> {
        let strings: Vec<String> = match raw {
            None => Vec::new(),
            // An escape takes up to six bytes for one.
            Some(raw) if raw.len() > MOST_STOPS * LONGEST_STOP_BYTES * 6 => return None,
            Some(raw @ [b'"', ..]) => vec![serde_json::from_slice(raw).ok()?],
            Some(raw) => serde_json::from_slice(raw).ok()?,
        };
        let fits = |stop: &String| (1..=LONGEST_STOP_BYTES).contains(&stop.len());
        if strings.len() > MOST_STOPS || !strings.iter().all(fits) {
            return None;
        }
        let longest = strings.iter().map(|stop| stop.chars().count()).max().unwrap_or(1);
        let held_chars = if are_shown { 0 } else { longest - 1 };
        Some(Self { strings, are_shown, held_chars })
    }

    pub fn is_empty(&self) -> bool {
        self.strings.is_empty()
    }

    /// The stop that is first to end after byte `searched`, and where it cuts the text.
    fn find(&self, text: &str, searched: usize) -> Option<(&str, usize)> {
        let end_of = |stop: &String| {
            let from = (searched + 1).saturating_sub(stop.len());
            let at = memchr::memmem::find(text.as_bytes().get(from..)?, stop.as_bytes())?;
            Some(from + at + stop.len())
        };
        let found = self.strings.iter().filter_map(|stop| Some((stop, end_of(stop)?)));
        let (stop, end) = found.min_by_key(|(_, end)| *end)?;
        Some((stop, if self.are_shown { end } else { end - stop.len() }))
    }
}

/// The end of the output, which the next stop may begin in.
#[derive(Debug, Clone)]
pub struct StopMatcher {
    text: String,
    /// The bytes of `text` that the client has.
    sent: usize,
}

impl StopMatcher {
    pub fn new(sent: &str, held: &str) -> Self {
        Self { text: [sent, held].concat(), sent: sent.len() }
    }

    /// Gives the text that the client may now have, and the stop that ends the answer.
    pub fn push<'a>(
        &mut self,
        stops: &'a Stops,
        new: &str,
        may_stop: bool,
        is_last: bool,
    ) -> (String, Option<&'a str>) {
        let searched = self.text.len();
        self.text.push_str(new);
        let found = stops.find(&self.text, searched).filter(|_| may_stop);
        let end = match found {
            Some((_, end)) => end,
            None if is_last => self.text.len(),
            None => start_of_last(&self.text, stops.held_chars),
        };
        let released = self.text.get(self.sent..end).unwrap_or_default().to_owned();
        self.sent = self.sent.max(end);
        let unneeded = start_of_last(&self.text, LONGEST_STOP_BYTES).min(self.sent);
        self.text.drain(..unneeded);
        self.sent -= unneeded;
        (released, found.map(|(stop, _)| stop))
    }
}
