//! The provider option that names the caller's CUDA stream.

use dlferry_bridge::{Result, error};

const STREAM_KEY: &str = "user_compute_stream";
const HAS_STREAM_KEY: &str = "has_user_compute_stream";

/// Rewrites the stream option of `settings` in decimal, and adds `has_user_compute_stream`, without
/// which ONNX Runtime silently ignores the stream. As in ONNX Runtime, 0 means no stream.
pub(super) fn normalize_settings(settings: &[(String, String)]) -> Result<Vec<(String, String)>> {
    let mut settings = settings.to_vec();
    let Some((_, text)) = settings.iter().rfind(|(key, _)| key == STREAM_KEY) else {
        return Ok(settings);
    };
    let stream = match text.trim().to_ascii_lowercase().strip_prefix("0x") {
        Some(digits) => usize::from_str_radix(digits, 16),
        None => text.trim().parse(),
    };
    let stream = stream.map_err(|_| {
        error!(
            InvalidArgument,
            "{STREAM_KEY} must be a decimal or hexadecimal stream handle, got {text:?}"
        )
    })?;
    settings.retain(|(key, _)| key != STREAM_KEY && key != HAS_STREAM_KEY);
    if stream != 0 {
        settings
            .extend([(HAS_STREAM_KEY.into(), "1".into()), (STREAM_KEY.into(), stream.to_string())]);
    }
    Ok(settings)
}

/// Returns the stream handle in `settings`, which must be [normalized](normalize_settings).
pub(super) fn get_stream(settings: &[(String, String)]) -> Option<usize> {
    let (_, handle) = settings.iter().find(|(key, _)| key == STREAM_KEY)?;
    handle.parse().ok()
}
