//! Searching and ordering names as people read them.

use std::cmp::Ordering;

use unicode_normalization::UnicodeNormalization;

/// Whether `text` has `wanted` in it, in any case, and however its accents are encoded.
pub fn mentions(text: &str, wanted: &str) -> bool {
    if text.is_ascii() && wanted.is_ascii() {
        let is_wanted = |part: &[u8]| part.eq_ignore_ascii_case(wanted.as_bytes());
        return wanted.is_empty() || text.as_bytes().windows(wanted.len()).any(is_wanted);
    }
    // By way of capitals, so that `ß` meets `SS`, and a final sigma the other.
    let folded = |text: &str| {
        String::from_iter(text.nfkc().flat_map(char::to_uppercase).flat_map(char::to_lowercase))
    };
    folded(text).contains(&folded(wanted))
}

/// Puts `bulk-2` before `bulk-10`. Only equal names are equal.
pub fn natural_order(first: &str, second: &str) -> Ordering {
    parts(first).cmp(parts(second)).then_with(|| first.cmp(second))
}

/// Each number, as a digit followed by its length and its digits, and each other byte.
fn parts(text: &str) -> impl Iterator<Item = (u8, usize, &[u8])> {
    text.as_bytes().chunk_by(|a, b| a.is_ascii_digit() && b.is_ascii_digit()).map(|part| {
        let digits = &part[part.iter().take_while(|&&byte| byte == b'0').count()..];
        if part[0].is_ascii_digit() { (b'0', digits.len(), digits) } else { (part[0], 0, part) }
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn text_is_found_in_any_case_and_numbers_are_ordered_by_value() {
        assert!(
            mentions("Motor: Überhitzung", "u\u{308}berhitzung") && mentions("STRASSE", "straße")
        );
        assert!(!mentions("Überhitzung", "uber"));
        let mut names =
            ["bulk-10", "bulk-2", "bulk-02", "bulk", "bulk-2a", "amr-99999999999999999999"];
        names.sort_by(|a, b| natural_order(a, b));
        assert_eq!(
            names,
            ["amr-99999999999999999999", "bulk", "bulk-02", "bulk-2", "bulk-2a", "bulk-10"]
        );
    }
}
