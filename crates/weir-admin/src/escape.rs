//! Escapes client-supplied text for terminals and files.

/// Escapes control, zero-width and bidirectional formatting characters as `\uXXXX`.
pub fn escape_control_chars(text: &str) -> String {
    escape_chars(text, is_unprintable)
}

/// Escapes the unprintable characters that JSON permits unescaped.
pub fn escape_json(text: &str) -> String {
    escape_chars(text, |character| character >= '\x7f' && is_unprintable(character))
}

fn is_unprintable(character: char) -> bool {
    character.is_control()
        || matches!(character, '\u{61c}' | '\u{200b}'..='\u{200f}' | '\u{2028}'..='\u{202e}' | '\u{2060}'..='\u{2069}' | '\u{feff}')
}

fn escape_chars(text: &str, should_escape: fn(char) -> bool) -> String {
    let mut escaped = String::with_capacity(text.len());
    for character in text.chars() {
        if should_escape(character) {
            escaped += &format!("\\u{:04x}", character as u32)
        } else {
            escaped.push(character)
        }
    }
    escaped
}
