//! Finds the tokens of a rendered chat that belong to the assistant's turns.

use std::ops::Range;

use anyhow::{Context, Result, ensure};

use super::conversation::Conversation;
use super::row_encoding::count_common_bytes;
use super::template::{ChatTemplate, SPAN_MARKERS};
use super::token_file::Token;
use super::tokenizer::Tokenizer;

const REMEDY: &str = "pass a --chat-template that has {% generation %} blocks";

/// Returns the chat's tokens. A token is a target if it overlaps an assistant turn.
pub fn encode_chat(tokenizer: &Tokenizer, template: &ChatTemplate, conversation: &Conversation) -> Result<Vec<Token>> {
    let Conversation { messages, tools } = conversation;
    let text = &template.render(messages, tools.as_ref(), false)?;
    let spans = match template.render_marked(messages, tools.as_ref())? {
        Some(marked) => list_marked_spans(&marked, text)?,
        None => {
            let mut spans: Vec<Range<usize>> = Vec::new();
            for index in (0..messages.len()).filter(|&index| messages[index]["role"] == "assistant") {
                let before = template.render(&messages[..index], tools.as_ref(), true);
                let before = match index {
                    0 => before.context("the chat starts with an assistant turn, which has no prompt in this template; put a user or system turn before it"),
                    _ => before,
                }?;
                let through = template.render(&messages[..=index], tools.as_ref(), false)?;
                let span = find_span(tokenizer, text, [&before, &through], spans.last().map_or(0, |span| span.end))?;
                let describe =
                    || format!("the assistant turn at index {index} is not found in the rendered chat; {REMEDY}");
                spans.push(span.with_context(describe)?);
            }
            spans
        }
    };
    // The tokenizer gives no offsets, so both the spans and the tokens are measured in spelled characters.
    let measure = |offset: usize| anyhow::Ok(tokenizer.measure_spelling(&tokenizer.encode_rendered(&text[..offset])?));
    let spans = spans.into_iter().map(|span| Ok(measure(span.start)?..measure(span.end)?));
    let (spans, mut end) = (spans.collect::<Result<Vec<_>>>()?, 0);
    let tokens = tokenizer.encode_rendered(text)?.into_iter().map(|id| {
        let start = end;
        end += tokenizer.measure_spelling(&[id]);
        Token::new(id, spans.iter().any(|span| start.max(span.start) < end.min(span.end)))
    });
    Ok(tokens.collect())
}

fn list_marked_spans(marked: &str, text: &str) -> Result<Vec<Range<usize>>> {
    ensure!(
        marked.replace(SPAN_MARKERS, "") == text,
        "the chat contains U+FDD0 or U+FDD1, or its template edits the text of a {{% generation %}} block"
    );
    let offsets = marked.match_indices(SPAN_MARKERS).enumerate();
    let offsets: Vec<_> = offsets.map(|(index, (offset, marker))| offset - index * marker.len()).collect();
    Ok(offsets.as_chunks().0.iter().map(|&[start, end]| start..end).collect())
}

/// `before` and `through` render the messages before and through one turn. Neither is a prefix of `text` if the
/// template drops the reasoning of earlier turns: they are then aligned at their last special token.
fn find_span(
    tokenizer: &Tokenizer,
    text: &str,
    [before, through]: [&str; 2],
    previous_end: usize,
) -> Result<Option<Range<usize>>> {
    let mut start = Some(count_common_bytes(text, before));
    if start < Some(previous_end) {
        start = tokenizer.find_last_special_token(before)?.and_then(|(offset, token)| {
            let (text_offset, _) = text.match_indices(token).nth(before[..offset].matches(token).count())?;
            Some(text_offset + count_common_bytes(&text[text_offset..], &before[offset..]))
        });
    }
    let Some(start) = start.filter(|&start| start >= previous_end) else { return Ok(None) };
    let end = match text.starts_with(through) {
        true => Some(through.len()),
        false => tokenizer.find_last_special_token(through)?.and_then(|(offset, _)| {
            let tail = &through[offset..];
            Some(start + text[start..].find(tail)? + tail.len())
        }),
    };
    Ok(end.filter(|&end| end > start).map(|end| start..end))
}
