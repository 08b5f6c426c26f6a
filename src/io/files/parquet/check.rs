//! Checking the arrays that Parquet's reader builds unchecked.

use arrow_array::cast::AsArray;
use arrow_array::{Array, StringViewArray};
use arrow_data::{ByteView, MAX_INLINE_VIEW_LEN};
use arrow_schema::ArrowError;

pub(super) fn check(array: &dyn Array) -> Result<(), ArrowError> {
    let data = array.to_data();
    if array.as_string_view_opt().is_some_and(is_sound_ascii) {
        data.validate()?;
        data.validate_nulls()
    } else {
        data.validate_full()
    }
}

/// Returns whether all views are valid and their text is ASCII. That is quicker than Arrow's check,
/// which decodes each string's UTF-8 and for short ones takes as long as reading them.
fn is_sound_ascii(array: &StringViewArray) -> bool {
    const HIGH_BITS: u128 = u128::from_le_bytes([0x80; 16]);
    let buffers = array.data_buffers();
    array.views().iter().all(|&bits| {
        let ByteView { length, prefix, buffer_index, offset } = bits.into();
        if length <= MAX_INLINE_VIEW_LEN {
            let text = bits >> 32;
            return text & (HIGH_BITS | u128::MAX << (8 * length)) == 0;
        }
        let text = buffers
            .get(buffer_index as usize)
            .and_then(|buffer| buffer.get(offset as usize..)?.get(..length as usize));
        text.is_some_and(|text| text.starts_with(&prefix.to_le_bytes()) && text.is_ascii())
    })
}

#[cfg(test)]
mod tests {
    use arrow_array::builder::make_view;
    use arrow_buffer::Buffer;

    use super::*;

    #[test]
    fn the_quick_check_passes_only_what_arrow_passes() {
        let payload = b"thirteen and more\xFF letters, \xC3\xA9 too";
        let long = |start: usize, len: usize| make_view(&payload[start..][..len], 0, start as u32);
        let inline = |text: &[u8]| make_view(text, 0, 0);
        let cases = [
            (inline(b""), true),
            (inline(b"twelve bytes"), true),
            (inline("é".as_bytes()), true),
            (inline(b"twelve byte\xFF"), false),
            (inline(b"a") | 1 << 40, false),
            (long(0, 17), true),
            (long(18, 16), true),
            (long(0, 18), false),
            (long(0, 13) ^ 1 << 32, false),
            (long(0, 13) | 1 << 64, false),
            (long(0, 13) | 99, false),
        ];
        for (view, is_valid) in cases {
            let views = vec![inline(b"ok"), view].into();
            let buffers = [Buffer::from(payload)];
            // SAFETY: it is only checked.
            let array = unsafe { StringViewArray::new_unchecked(views, buffers.into(), None) };
            assert_eq!(check(&array).is_ok(), is_valid, "{view:#x}");
        }
    }
}
