//! Flags that fix the dynamic dimensions of a model's inputs.
//!
//! One argument may list several entries, as in `batch=1,length=8`, but a name may itself contain
//! commas, colons or spaces. Each argument is therefore parsed in several ways, and the first
//! interpretation whose names the model declares is used.

use dlferry::{Dim, Model};

#[derive(clap::Args)]
pub(crate) struct DimFlags {
    /// Fix input shapes, as in ids:1,128 mask:1x128. A dimension of -1 is left unchanged. In a
    /// fold, a number or a name may replace a fixed dimension, as in ids:batch,128
    #[arg(long = "input-shape", alias = "input-shapes", value_name = "NAME:SHAPE", value_parser = parse_input_shapes)]
    input_shapes: Vec<AmbiguousArgument<InputShape>>,
    /// Fix named input dimensions, as in batch=1,length=8
    #[arg(long = "dim", alias = "dims", value_name = "NAME=N", value_parser = parse_dims)]
    pub dims: Vec<DimsArgument>,
}

impl DimFlags {
    /// Returns the entries of all `--input-shape` flags, disambiguated by the inputs of `model`.
    pub fn resolve_input_shapes(&self, model: &Model) -> Vec<&InputShape> {
        let inputs = model.inputs();
        resolve_entries(&self.input_shapes, |(name, _)| {
            inputs.iter().any(|input| input.name() == name)
        })
    }
}

/// The interpretations of an argument as a list of entries, from which the model selects one.
#[derive(Clone)]
pub(crate) struct AmbiguousArgument<T> {
    preferred: Vec<Vec<T>>,
    /// The interpretation that is used if each preferred one has an undeclared name.
    list_entries: Vec<T>,
}

pub(crate) type DimsArgument = AmbiguousArgument<(String, i64)>;

/// The name and shape of an input.
type InputShape = (String, Vec<Dim>);

fn resolve_entries<T>(
    arguments: &[AmbiguousArgument<T>],
    is_declared: impl Fn(&T) -> bool,
) -> Vec<&T> {
    let mut entries = Vec::new();
    for argument in arguments {
        let declared = argument.preferred.iter().find(|entries| entries.iter().all(&is_declared));
        entries.extend(declared.unwrap_or(&argument.list_entries));
    }
    entries
}

/// Returns the entries of `arguments`, disambiguated by the named input dimensions of `models`.
pub(crate) fn resolve_dims<'a>(
    arguments: &'a [DimsArgument],
    models: &[&Model],
) -> Vec<&'a (String, i64)> {
    let inputs: Vec<_> = models.iter().flat_map(|model| model.inputs()).collect();
    resolve_entries(arguments, |(name, _)| {
        let mut dims =
            inputs.iter().flat_map(|input| input.value_type().shape().unwrap_or_default());
        dims.any(|dim| matches!(dim, Dim::Named(dim_name) if dim_name == name))
    })
}

/// Parses `NAME:SHAPE`, splitting at the last `:` or `=` because a name may contain either.
fn parse_input_shape(text: &str) -> Result<InputShape, &'static str> {
    let message = "expected an input name and a shape, such as ids:1,128 or ids:1x128";
    let (name, shape) = text.rsplit_once([':', '=']).ok_or(message)?;
    let shape = shape.trim().trim_start_matches(['[', '(']).trim_end_matches([']', ')']);
    let words: Vec<&str> = shape.split([',', ' ']).filter(|word| !word.is_empty()).collect();
    let dims = words.iter().flat_map(|word| split_at_times_signs(word, words.len() == 1));
    let dims = dims.filter(|dim| !["", "x", "X"].contains(dim)).map(|dim| match dim {
        "?" | "-1" | "None" => Some(Dim::Unknown),
        _ if dim.starts_with(|c: char| c.is_alphabetic() || c == '_') => {
            Some(Dim::Named(dim.into()))
        }
        _ => dim.parse().ok().filter(|&value| value >= 0).map(Dim::Fixed),
    });
    Ok((name.trim().into(), dims.collect::<Option<_>>().ok_or(message)?))
}

/// Splits `word` at each `x` next to a number, as in `1x128` or `Nx3`. If the shape has other
/// words, a name such as `idx2` is not split.
fn split_at_times_signs(word: &str, is_whole_shape: bool) -> Vec<&str> {
    let is_numeric = |character: char| character.is_ascii_digit() || "?-".contains(character);
    let mut dims = Vec::new();
    let mut start = 0;
    for (index, _) in word.match_indices(['x', 'X']) {
        if word[start..index].chars().all(is_numeric) && index > start
            || (is_whole_shape || index == 0) && word[index + 1..].starts_with(is_numeric)
        {
            dims.push(&word[start..index]);
            start = index + 1;
        }
    }
    dims.push(&word[start..]);
    dims
}

fn parse_input_shapes(text: &str) -> Result<AmbiguousArgument<InputShape>, &'static str> {
    let is_complete =
        |entry: &str| parse_input_shape(entry).is_ok_and(|(_, dims)| !dims.is_empty());
    let parse_list = |entries: Vec<&str>| entries.into_iter().map(parse_input_shape).collect();
    // A word without a colon either names a dimension, or starts an input name that has a space.
    let named_dims: Result<Vec<_>, _> =
        parse_list(split_entries(text, is_complete, |word| word.contains([':', '='])));
    let spaced_names = parse_list(split_entries(text, is_complete, is_non_numeric));
    let preferred = [parse_list(vec![text]), spaced_names.clone()].into_iter().flatten().collect();
    Ok(AmbiguousArgument { preferred, list_entries: named_dims.or(spaced_names)? })
}

fn is_non_numeric(word: &str) -> bool {
    !word.chars().all(|character| "0123456789-?xX])".contains(character))
}

fn parse_dim(text: &str) -> Result<(String, i64), &'static str> {
    let message =
        "expected a dimension name and a non-negative integer, such as batch=1 or batch=1,length=8";
    let (name, size) = text.rsplit_once(['=', ':']).ok_or(message)?;
    match size.trim().parse::<i64>() {
        Ok(size) if size >= 0 => Ok((name.trim().into(), size)),
        _ => Err(message),
    }
}

pub(crate) fn parse_dims(text: &str) -> Result<DimsArgument, &'static str> {
    let entries = split_entries(text, |entry| parse_dim(entry).is_ok(), is_non_numeric);
    let list_entries = entries.into_iter().map(parse_dim).collect::<Result<_, _>>()?;
    Ok(AmbiguousArgument {
        preferred: Vec::from_iter(parse_dim(text).map(|dim| vec![dim])),
        list_entries,
    })
}

/// Splits `text` at each comma, semicolon or space that follows a complete entry and precedes a
/// word for which `starts_name` is true.
fn split_entries(
    text: &str,
    is_complete: impl Fn(&str) -> bool,
    starts_name: fn(&str) -> bool,
) -> Vec<&str> {
    const SEPARATORS: [char; 3] = [',', ';', ' '];
    let text = text.trim().trim_end_matches([',', ';']);
    let mut entries = Vec::new();
    let mut start = 0;
    for (index, _) in text.match_indices(SEPARATORS) {
        let remainder = text[index..].trim_start_matches(SEPARATORS);
        let next_token = remainder.split(SEPARATORS).next().unwrap_or_default();
        let starts_entry = remainder.contains([':', '=']) && starts_name(next_token);
        if index > start && starts_entry && is_complete(&text[start..index]) {
            entries.push(&text[start..index]);
            start = text.len() - remainder.len();
        }
    }
    entries.push(&text[start..]);
    entries
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Formats `entries` as in `a[1, n] b[?]`.
    fn format_entries<'a>(entries: impl IntoIterator<Item = &'a InputShape>) -> String {
        let format_entry = |(name, dims): &InputShape| {
            let dims: Vec<String> = dims.iter().map(Dim::to_string).collect();
            format!("{name}[{}]", dims.join(", "))
        };
        entries.into_iter().map(format_entry).collect::<Vec<_>>().join(" ")
    }

    #[test]
    fn parse_input_shape_accepts_every_notation() {
        let format_shape = |text| format_entries([&parse_input_shape(text).unwrap()]);
        for text in ["in:0:1,128", "in:0:1x128", "in:0: 1, 128", "in:0=[1 128]", "in:0:(1 x 128,)"]
        {
            assert_eq!(format_shape(text), "in:0[1, 128]");
        }
        assert_eq!(format_shape("x:"), "x[]");
        assert_eq!(format_shape("x:?,-1,0"), "x[?, ?, 0]");
        assert_eq!(format_shape("x:Nx3xmax_len"), "x[N, 3, max_len]");
        assert_eq!(format_shape("x:idx2,max_len"), "x[idx2, max_len]");
    }

    #[test]
    fn parse_input_shape_rejects_invalid_syntax() {
        for text in ["1,128", "x:1,2n", "x:-2", "x:1.5"] {
            assert!(parse_input_shape(text).is_err(), "{text}");
        }
    }

    #[test]
    fn parse_input_shapes_splits_list() {
        let resolve = |text| {
            let is_declared = |(name, _): &InputShape| ["a:0", "my x", "0"].contains(&&**name);
            format_entries(resolve_entries(&[parse_input_shapes(text).unwrap()], is_declared))
        };
        for text in [
            "a:0:1,8 my x:-1,2 0:3",
            "a:0:1x8,my x:?x2,0:3",
            "a:0=[1, 8]; my x=[-1, 2]; 0=[3];",
            " a:0:1 x 8,  my x:(-1, 2), 0:3,",
        ] {
            assert_eq!(resolve(text), "a:0[1, 8] my x[?, 2] 0[3]", "{text}");
        }
        assert_eq!(resolve("a:0:n,length,0:n,8"), "a:0[n, length] 0[n, 8]");
    }

    #[test]
    fn parse_dims_splits_list() {
        let expected = [("a".into(), 1), ("max(b, 2) + 1".into(), 8), ("x".into(), 0)];
        for text in ["a=1,max(b, 2) + 1=8,x=0", "a = 1; max(b, 2) + 1:8 x=0,"] {
            assert_eq!(parse_dims(text).unwrap().list_entries, expected, "{text}");
        }
    }

    #[test]
    fn parse_dims_rejects_invalid_entries() {
        for text in ["a=1,b", "a=1,b=-2", "a=1,8", ""] {
            assert!(parse_dims(text).is_err(), "{text}");
        }
    }
}
