//! The `ai.onnx.ml` domain.

use crate::{
    facts::{Contents, Fact, Sequence, data_type},
    ops::framework::{
        Cost, InferenceContext, Operator,
        context::to_symbols,
        cost::{compute_extent, compute_product},
        infer_same_shape,
    },
    protos::{attribute_type, decode_text},
    symbols::Sym,
};

pub fn find_operator(name: &str) -> Option<Operator> {
    let pure = |shape| Operator::pure(shape).sized_by_data();
    let make_model = |shape| pure(shape).dtype(data_type::FLOAT).cost(estimate_model_cost);
    Some(match name {
        "Binarizer" | "Imputer" => pure(infer_same_shape),
        "Normalizer" | "Scaler" => pure(infer_same_shape).dtype(data_type::FLOAT),
        "ArrayFeatureExtractor" => pure(infer_array_feature_extractor),
        "CategoryMapper" => pure(infer_category_mapper),
        "LabelEncoder" => pure(infer_label_encoder),
        "OneHotEncoder" => pure(infer_one_hot_encoder).dtype(data_type::FLOAT),
        "LinearClassifier" => {
            make_model(|context| infer_classifier(context, count_linear_scores(context)))
        }
        "SVMClassifier" => {
            make_model(|context| infer_classifier(context, count_svm_scores(context)))
        }
        "TreeEnsembleClassifier" => {
            make_model(|context| infer_classifier(context, count_classes(context)))
        }
        "LinearRegressor" => {
            make_model(|context| infer_regressor(context, context.get_int("targets").unwrap_or(1)))
        }
        "SVMRegressor" => make_model(|context| infer_regressor(context, 1)),
        "TreeEnsembleRegressor" => {
            make_model(|context| infer_regressor(context, context.get_int("n_targets")?))
        }
        "TreeEnsemble" => {
            make_model(|context| infer_regressor(context, context.get_int("n_targets")?))
                .dtype_from_input(0)
        }
        // These operators consume or produce maps, or rarely have constant inputs, and are not
        // evaluated.
        "FeatureVectorizer" => {
            Operator::shape_only(infer_feature_vectorizer).dtype(data_type::FLOAT)
        }
        "DictVectorizer" => Operator::shape_only(infer_dict_vectorizer),
        "CastMap" => Operator::shape_only(infer_cast_map),
        "ZipMap" => Operator::shape_only(infer_zip_map).dtype_by_rule(),
        _ => return None,
    })
}

fn count_strings(context: &InferenceContext<'_>, name: &str) -> usize {
    context
        .get_attribute(name, attribute_type::STRINGS)
        .map_or(0, |attribute| attribute.strings.len())
}

/// Returns the length of whichever of the attributes `strings_name` and `ints_name` is set.
fn get_list_len(
    context: &InferenceContext<'_>,
    strings_name: &str,
    ints_name: &str,
) -> Option<i64> {
    let len = count_strings(context, strings_name)
        .max(context.get_ints(ints_name).map_or(0, <[i64]>::len));
    (len > 0).then_some(len as i64)
}

/// Returns the row count of the first input. A rank-1 input is one row.
fn count_rows(context: &InferenceContext<'_>) -> Option<Sym> {
    match context.get_dims(0)? {
        [_] => Some(Sym::Known(1)),
        [rows, _] => Some(*rows),
        _ => None,
    }
}

fn infer_array_feature_extractor(context: &mut InferenceContext<'_>) -> Option<()> {
    let mut dims = context.get_dims(0)?.to_vec();
    *dims.last_mut()? = context.symbols.product(context.get_dims(1)?);
    // ONNX Runtime promotes a vector to a one-row matrix, and onnx does not.
    if dims.len() == 1 { None } else { context.set_shape(dims) }
}

fn infer_category_mapper(context: &mut InferenceContext<'_>) -> Option<()> {
    context.set_dtype(match context.get_dtype(0) {
        data_type::STRING => data_type::INT64,
        data_type::INT64 => data_type::STRING,
        _ => data_type::UNDEFINED,
    });
    infer_same_shape(context)
}

fn infer_label_encoder(context: &mut InferenceContext<'_>) -> Option<()> {
    // Version 1 has no `values_*` attribute, and maps between strings and integers in either
    // direction.
    infer_category_mapper(context);
    for attribute in &context.node.attribute {
        context.set_dtype(match decode_text(&attribute.name) {
            "values_strings" => data_type::STRING,
            "values_int64s" => data_type::INT64,
            "values_floats" => data_type::FLOAT,
            "values_tensor" => attribute.t.as_ref()?.data_type?,
            _ => continue,
        });
    }
    Some(())
}

fn infer_one_hot_encoder(context: &mut InferenceContext<'_>) -> Option<()> {
    let categories = get_list_len(context, "cats_strings", "cats_int64s")?;
    context.set_shape([context.get_dims(0)?, &[categories.into()]].concat())
}

fn count_classes(context: &InferenceContext<'_>) -> Option<i64> {
    get_list_len(context, "classlabels_strings", "classlabels_ints")
        .or_else(|| get_list_len(context, "classlabels_strings", "classlabels_int64s"))
}

/// Returns the number of scores per row of a LinearClassifier. Two classes may share one intercept.
fn count_linear_scores(context: &InferenceContext<'_>) -> Option<i64> {
    let intercepts = context.get_floats("intercepts")?.len() as i64;
    count_classes(context)
        .filter(|&class_count| class_count == intercepts || (class_count, intercepts) == (2, 1))
}

/// Returns the number of scores per row of an SVMClassifier. With support vectors and no
/// probabilities, there is one score for each pair of classes.
fn count_svm_scores(context: &InferenceContext<'_>) -> Option<i64> {
    let class_count = count_classes(context).filter(|&class_count| class_count > 1)?;
    let has_floats = |name| context.get_floats(name).is_some_and(|values| !values.is_empty());
    let is_pairwise = has_floats("support_vectors") && !has_floats("prob_a") && class_count > 2;
    Some(if is_pairwise { class_count * (class_count - 1) / 2 } else { class_count })
}

fn infer_classifier(context: &mut InferenceContext<'_>, scores: Option<i64>) -> Option<()> {
    let has_names = count_strings(context, "classlabels_strings") > 0;
    context.set_dtype(if has_names { data_type::STRING } else { data_type::INT64 });
    context.set_output_dtype(1, data_type::FLOAT);
    let rows = count_rows(context)?;
    let scores = scores.map_or_else(|| context.symbols.make_dim(), Sym::Known);
    context.set_output(1, data_type::FLOAT, [rows, scores]);
    context.set_shape([rows])
}

fn infer_regressor(context: &mut InferenceContext<'_>, targets: i64) -> Option<()> {
    context.set_shape([count_rows(context)?, targets.into()])
}

/// Estimates the cost as one operation per input row and model parameter.
fn estimate_model_cost(context: &InferenceContext<'_>) -> Option<Cost> {
    let lens = context
        .node
        .attribute
        .iter()
        .map(|attribute| attribute.floats.len().max(attribute.ints.len()));
    let rows = compute_extent(&[count_rows(context)?])?;
    let vectors = context.get_floats("coefficients").map_or(0, <[f32]>::len) as u64;
    let has_vectors = context.get_floats("support_vectors").is_some();
    let memory = if has_vectors { compute_product([rows, vectors, 4]) } else { 0 };
    Some(Cost::from_steps(rows.saturating_mul(lens.max()? as u64)).with_memory(memory))
}

fn infer_feature_vectorizer(context: &mut InferenceContext<'_>) -> Option<()> {
    let columns = context.symbols.sum(&to_symbols(context.get_ints("inputdimensions")?));
    context.set_shape([count_rows(context)?, columns])
}

fn infer_dict_vectorizer(context: &mut InferenceContext<'_>) -> Option<()> {
    if let Contents::Map(_, value) = &context.get_input(0)?.contents {
        context.set_dtype(value.dtype);
    }
    context.set_shape([
        1.into(),
        get_list_len(context, "string_vocabulary", "int64_vocabulary")?.into(),
    ])
}

fn infer_cast_map(context: &mut InferenceContext<'_>) -> Option<()> {
    context.set_dtype(match context.get_string("cast_to") {
        Some(b"TO_STRING") => data_type::STRING,
        Some(b"TO_INT64") => data_type::INT64,
        _ => data_type::FLOAT,
    });
    let len = match context.get_string("map_form") {
        Some(b"SPARSE") => context.get_int("max_map").unwrap_or(1).into(),
        _ => context.symbols.make_dim(),
    };
    context.set_shape([1.into(), len])
}

fn infer_zip_map(context: &mut InferenceContext<'_>) -> Option<()> {
    let key = if count_strings(context, "classlabels_strings") > 0 {
        data_type::STRING
    } else {
        data_type::INT64
    };
    let len = count_rows(context).unwrap_or_else(|| context.symbols.make_dim());
    let map = Fact::new_map(key, Fact::from_dims(data_type::FLOAT, &[]));
    context.set_fact(0, Sequence::new_uniform(&map, len).into());
    Some(())
}
