//! The forms in which vLLM takes images, audio, video and embeddings.

use xxhash_rust::xxh3::xxh3_64;

use crate::json::{self, Node};
use crate::openai::Route;

/// More than vLLM has. It bounds the look-ups that a hostile `features` can cause.
const MOST_MODALITIES: usize = 8;

/// Each holds the JSON that identifies it.
#[derive(Clone, Copy)]
pub enum Media<'a> {
    Inline(&'a [u8]),
    Remote(&'a [u8]),
}

impl<'a> Media<'a> {
    fn at(url: Node<'a>) -> Option<Self> {
        let scheme = url.string().filter(|url| !url.is_empty())?.get(..5);
        Some(match scheme {
            Some(scheme) if scheme.eq_ignore_ascii_case(b"data:") => Self::Inline(url.raw()),
            _ => Self::Remote(url.raw()),
        })
    }

    fn inline(data: Node<'a>) -> Option<Self> {
        (!data.is_blank()).then_some(Self::Inline(data.raw()))
    }

    fn in_member(route: Route, member: Node<'a>, kind: &[u8]) -> Option<Self> {
        match (route, member.key()) {
            (Route::Messages, b"source") if kind == b"image" => match &*member.keyword("type") {
                b"url" => Self::at(member.get("url")?),
                _ => Self::inline(member.get("data")?),
            },
            (Route::Generate, b"url") => Self::at(member),
            (Route::Messages | Route::Generate, _) => None,
            (_, b"image_url" | b"audio_url" | b"video_url") => {
                Self::at(member.get("url").unwrap_or(member))
            }
            (_, b"input_audio") => Self::inline(member.get("data")?),
            (_, b"image_embeds" | b"audio_embeds" | b"video_embeds") => Self::inline(member),
            (_, b"data") if matches!(kind, b"prompt_embeds" | b"") => Self::inline(member),
            // No release reads files, but until the engine says so they must not weigh as text.
            (_, b"file" | b"file_data") => Self::inline(member),
            _ => None,
        }
    }

    pub fn identity(self) -> &'a [u8] {
        let (Self::Inline(raw) | Self::Remote(raw)) = self;
        raw
    }
}

/// All that a part holds. Which of several the engine picks depends on its version.
pub fn in_part(route: Route, part: Node<'_>) -> impl Iterator<Item = Media<'_>> {
    let kind = part.keyword("type");
    part.children().filter_map(move |member| Media::in_member(route, member, &kind))
}

/// The name under which engines cache a part's media, in place of a hash of it.
pub fn uuid(route: Route, part: Node<'_>) -> Option<&[u8]> {
    // The Anthropic route does not pass it on.
    part.get("uuid").filter(|_| route != Route::Messages).map(Node::raw)
}

/// An item of `features`, whose placeholder tokens are already among the ids.
pub struct PlacedMedia {
    pub offset: usize,
    pub digest: u64,
}

fn read_features(features: &[u8], visit: impl FnMut(Node)) -> &[u8] {
    json::outline(features, |key| key != b"is_embed", visit)
}

fn modalities<'a>(features: Node<'a>, key: &str) -> impl Iterator<Item = Node<'a>> + use<'a> {
    features.get(key).into_iter().flat_map(Node::children)
}

/// In the order of their offsets.
pub fn placed(features: &[u8]) -> Vec<PlacedMedia> {
    let mut found = Vec::new();
    read_features(features, |features| {
        for hashes in modalities(features, "mm_hashes").take(MOST_MODALITIES) {
            let ranges = modalities(features, "mm_placeholders").find(|x| x.key() == hashes.key());
            let items = ranges.into_iter().flat_map(Node::children).zip(hashes.children());
            found.extend(items.filter_map(|(range, hash)| {
                let offset = json::lax::integer(range.get("offset")?.raw())?.try_into().ok()?;
                Some(PlacedMedia { offset, digest: xxh3_64(hash.raw()) })
            }));
        }
    });
    found.sort_by_key(|item| item.offset);
    found
}

/// Shows the name under which each item of `features` is cached. Gives what it could not read.
pub fn each_hash<'a>(features: &'a [u8], found: &mut dyn FnMut(&[u8])) -> &'a [u8] {
    read_features(features, |features| {
        let hashes = modalities(features, "mm_hashes").flat_map(Node::children);
        hashes.for_each(|hash| found(hash.raw()));
    })
}

/// Whether `features` names an item by its hash alone, for the engine to find in its cache.
pub fn omits_tensors(features: &[u8]) -> bool {
    let mut omits = false;
    let unread = read_features(features, |features| {
        let count = |key| {
            let items = modalities(features, key).flat_map(Node::children);
            items.filter(|item| !item.is_blank()).count()
        };
        omits |= count("kwargs_data") + count("kwargs_refs") < count("mm_hashes");
    });
    omits || !unread.is_empty()
}
