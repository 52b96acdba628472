//! These are host names, in the one spelling that routing compares: lower case, no port, no final
//! dot.

use std::borrow::Cow;
use std::net::Ipv6Addr;

const MAX_LENGTH: usize = 253;

/// Returns the routing key of a `Host` header or an authority, or `None` if that is malformed.
pub fn of_authority(authority: &[u8]) -> Option<Cow<'_, str>> {
    let authority = std::str::from_utf8(authority).ok()?;
    match authority.rsplit_once(':') {
        Some((host, port)) if port.bytes().all(|byte| byte.is_ascii_digit()) => normalize(host),
        _ => normalize(authority),
    }
}

/// Returns the routing key of a bare host name or address, or `None` if it is neither.
pub fn normalize(host: &str) -> Option<Cow<'_, str>> {
    if let Some(address) = host.strip_prefix('[') {
        let address: Ipv6Addr = address.strip_suffix(']')?.parse().ok()?;
        return Some(format!("[{address}]").into());
    }
    let host = host.strip_suffix('.').unwrap_or(host);
    if host.len() > MAX_LENGTH || !host.as_bytes().split(|&byte| byte == b'.').all(is_label) {
        return None;
    }
    Some(if host.bytes().any(|byte| byte.is_ascii_uppercase()) {
        host.to_ascii_lowercase().into()
    } else {
        host.into()
    })
}

/// Underscores are not legal in host names, but container networks hand them out.
fn is_label(label: &[u8]) -> bool {
    (1..=63).contains(&label.len())
        && label.iter().all(|byte| byte.is_ascii_alphanumeric() || matches!(byte, b'-' | b'_'))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn case_port_and_final_dot_play_no_part() {
        for spelling in ["app.test", "APP.Test", "app.test:8080", "app.test.", "App.test.:80"] {
            assert_eq!(of_authority(spelling.as_bytes()).unwrap(), "app.test");
        }
        assert_eq!(of_authority(b"[0:0::1]:8082").unwrap(), "[::1]");
        assert_eq!(of_authority(b"[::1]").unwrap(), "[::1]");
    }

    #[test]
    fn anything_but_a_host_and_port_is_malformed() {
        for bad in ["", ".", ":80", "a..b", "a b", "a/b", "u@a", "a:b", "a:1:2", "[::1", "a,b"] {
            assert_eq!(of_authority(bad.as_bytes()), None, "{bad}");
        }
    }
}
