//! Suggests a correction for an unknown name.

/// Only this many trailing bytes of a name are compared, which keeps the time linear. Weight names
/// usually differ at the end.
const MAX_COMPARED_LEN: usize = 128;

/// Returns the item of `names` with the smallest case-insensitive edit distance to `requested`. A
/// name that is within one edit of `requested`, or contains it, ranks before all others.
pub fn suggest_name<'a>(requested: &str, names: impl Iterator<Item = &'a str>) -> Option<&'a str> {
    let requested = normalize_name(requested.trim());
    names.min_by_key(|name| {
        let name = normalize_name(name);
        let distance = strsim::osa_distance(&requested, &name);
        let is_far = distance > 1 && !name.contains(&requested);
        (is_far, distance)
    })
}

fn normalize_name(name: &str) -> String {
    let start = name.ceil_char_boundary(name.len().saturating_sub(MAX_COMPARED_LEN));
    name[start..].to_lowercase()
}

#[cfg(test)]
mod tests {
    #[test]
    fn suggest_name_matches_typos_letter_case_and_substrings() {
        let names = ["bias", "encoder.layer.0.dense.weight", "encoder.layer.1.dense.weight", "pos"];
        for (requested, index) in
            [("bais", 0), ("BIAS ", 0), ("1.dense", 2), ("encoder.layers.1.dense.weight", 2)]
        {
            assert_eq!(super::suggest_name(requested, names.into_iter()), Some(names[index]));
        }
    }
}
