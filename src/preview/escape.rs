//! Keeping users' text as text, within the width of a cell.

use unicode_width::UnicodeWidthStr;

use super::ELLIPSIS;

/// The most columns of a terminal that a name, a type, a text or a nested value takes.
pub(super) const MAX_CELL_WIDTH: usize = 36;

/// Replaces control, bidirectional and other invisible characters with Rust's escapes.
pub(super) fn visible(text: &str) -> String {
    let mut shown = String::with_capacity(text.len());
    // `escape_debug` knows what is printable. The escapes that it gives quotes and backslashes are undone.
    let mut escaped = text.escape_debug().peekable();
    while let Some(next) = escaped.next() {
        let plain = escaped.next_if(|after| next == '\\' && matches!(after, '\'' | '"' | '\\'));
        shown.push(plain.unwrap_or(next));
    }
    shown
}

/// Escapes what stands between a value's quotes. If the value `has_more`, its last character may be
/// incomplete, and is then left out.
pub(super) fn visible_bytes(bytes: &[u8], is_text: bool, has_more: bool) -> String {
    if !is_text {
        return bytes.escape_ascii().to_string();
    }
    let mut shown = String::new();
    let mut chunks = bytes.utf8_chunks().peekable();
    while let Some(chunk) = chunks.next() {
        shown += &visible(&chunk.valid().replace('\\', "\\\\").replace('"', "\\\""));
        if !has_more || chunks.peek().is_some() {
            shown += &chunk.invalid().escape_ascii().to_string();
        }
    }
    shown
}

/// Ends a text with an ellipsis if it is wider than `width`.
pub(super) fn cut(text: String, width: usize) -> String {
    // Combining marks have no width, so their number needs a limit too.
    let max_chars = 8 * width;
    if text.width() <= width && text.chars().nth(max_chars).is_none() {
        return text;
    }
    let ends = text.char_indices().map(|(end, _)| end).take(max_chars);
    let end = ends.take_while(|&end| text[..end].width() < width).last().unwrap_or(0);
    format!("{}{ELLIPSIS}", &text[..end])
}

pub(super) fn html_escaped(text: &str) -> String {
    let entities = [('&', "&amp;"), ('<', "&lt;"), ('>', "&gt;"), ('"', "&quot;"), ('\'', "&#39;")];
    entities.into_iter().fold(text.into(), |text, (special, entity)| text.replace(special, entity))
}
