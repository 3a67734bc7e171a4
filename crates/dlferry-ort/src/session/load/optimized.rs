//! Saves the model that ONNX Runtime has optimized, and repairs the file so that it can be
//! reloaded.

use std::{
    collections::{HashMap, HashSet},
    fs,
    path::Path,
};

use dlferry_bridge::{Error, ErrorKind, Result, bail};
use dlferry_codec::{
    ExternalData, Model, SaveOptions, internal,
    proto::{GraphProto, Text},
};

use super::{
    model_source::ModelSource,
    native::{NativeSession, SessionFactory},
    paths::{self, DATA_FILE_KEY},
    stripped_model,
};
use crate::{OptimizationLevel, SessionOptions, session::signature::Signature};

/// Configuration keys with these prefixes change how ONNX Runtime saves a model.
pub(super) const SAVING_KEYS: [&str; 2] = ["session.optimized_model", "session.save_"];

/// Creates a session that writes its model to `path`, and its weights to `data_name` in the same
/// directory.
pub(super) fn write_model(
    factory: &mut SessionFactory<'_>,
    model_source: ModelSource<'_>,
    options: &SessionOptions,
    path: &Path,
    data_name: &str,
) -> Result<NativeSession> {
    let write_options = options.clone().config(DATA_FILE_KEY, data_name);
    let session = factory.create_session(model_source, &write_options, Some(path))?;
    let repaired = repair_model(&Model::open(path)?)?;
    fs::write(path, repaired).map_err(|cause| Error::io(path, cause))?;

    // ONNX Runtime can write a model that it cannot load, so the file is verified by reloading it.
    let mut reload_options = options
        .clone()
        .optimization(OptimizationLevel::None)
        .config("session.disable_prepacking", "1");
    reload_options
        .config
        .retain(|key, _| !SAVING_KEYS.iter().any(|prefix| key.starts_with(prefix)));
    reload_options.profile = None;
    let reloaded = factory.create_session(ModelSource::File(path), &reload_options, None);
    let reloaded = reloaded.map_err(|error| {
        error.context("ONNX Runtime cannot reload the optimized model that it saved")
    })?;
    #[allow(unsafe_code)]
    // SAFETY: both sessions are valid.
    let (before, after) = unsafe {
        (Signature::from_session(session.ptr())?, Signature::from_session(reloaded.ptr())?)
    };
    if !before.has_same_io(&after) {
        bail!(
            Runtime,
            "the optimized model that ONNX Runtime saved has different inputs or outputs \
             from the original: expected {}, got {} in {path:?}",
            before.format_io(),
            after.format_io()
        );
    }
    Ok(session)
}

/// Creates a session, and saves its optimized model to `target` atomically. ONNX Runtime's own
/// writer overwrites in place, is limited to 2 GiB, and retains references to the data files of
/// `original`.
pub(super) fn save_model(
    factory: &mut SessionFactory<'_>,
    model_source: ModelSource<'_>,
    original: Option<&Model>,
    options: &SessionOptions,
    target: &Path,
) -> Result<NativeSession> {
    let mut scratch = tempfile::Builder::new();
    let scratch =
        scratch.prefix(".dlferry-").suffix(".tmp").tempdir_in(internal::get_parent_dir(target));
    let scratch = scratch.map_err(|cause| Error::io(target, cause))?;
    if paths::saves_ort_format(options, target) {
        let path = scratch.path().join("model.ort");
        let session = factory.create_session(model_source, options, Some(&path))?;
        internal::write_file(target, &internal::map_file(&path)?)?;
        return Ok(session);
    }
    let path = scratch.path().join("model.onnx");
    if let Some(data_name) = options.config.get(DATA_FILE_KEY).filter(|name| !name.is_empty()) {
        if Path::new(data_name).file_name() != Some(data_name.as_ref()) {
            bail!(
                InvalidArgument,
                "configuration key {DATA_FILE_KEY:?}: expected a file name without a directory, \
                 got {data_name:?}"
            );
        }
        let path = scratch.path().join(format!("{data_name}.onnx"));
        let session = write_model(factory, model_source, options, &path, data_name)?;
        let data_path = scratch.path().join(data_name);
        if data_path.exists() {
            let data = internal::map_file(&data_path)?;
            internal::write_file(&target.with_file_name(data_name), &data)?;
        }
        internal::write_file(target, &internal::map_file(&path)?)?;
        return Ok(session);
    }
    if let Some(key) = options.find_config_key(&["session.save_external"]) {
        bail!(InvalidArgument, "configuration key {key:?} requires the key {DATA_FILE_KEY:?}");
    }
    let session = write_model(factory, model_source, options, &path, "model.data")?;
    let mut model = Model::open(path)?;
    let mut external = ExternalData::Never;
    if let Some(original) = original
        && !internal::list_data_files(original).is_empty()
    {
        internal::inherit_data_files(&mut model, original);
        external = ExternalData::Auto;
    }
    let saved = match model.save(target, SaveOptions::new().external_data(external)) {
        // A model that exceeds the size limit of one file is saved with external data.
        Err(error) if error.kind() == ErrorKind::Limit => model.save(target, SaveOptions::new()),
        saved => saved,
    };
    saved?;
    Ok(session)
}

/// Serializes `model` with two defects of ONNX Runtime's writer repaired: it externalizes tensors
/// that shape inference reads, and it may list a subgraph's weight twice, as two initializers or as
/// an initializer and its original Constant node.
fn repair_model(model: &Model) -> Result<Vec<u8>> {
    let mut proto = model.proto().clone();
    let read_by_value = internal::find_names_read_by_value(&proto);
    let repair_graph = |graph: &mut GraphProto| -> Result<()> {
        // Of two initializers with one name, the second refers to the data file, and is retained.
        let mut initializer_names = HashSet::new();
        graph.initializer.reverse();
        graph.initializer.retain(|tensor| initializer_names.insert(tensor.name.clone()));
        graph.initializer.reverse();
        graph.node.retain(|node| {
            internal::get_standard_op(node) != b"Constant"
                || !initializer_names.contains(&node.output.first().cloned())
        });
        for (name, tensor) in stripped_model::iter_weights_mut(graph) {
            if read_by_value.contains(&name) {
                stripped_model::inline_external_data(tensor, model)?;
            }
        }
        Ok(())
    };
    if let Some(graph) = &mut proto.graph {
        repair_graph(graph)?;
    }
    let mut result = Ok(());
    internal::edit_all_nodes(&mut proto, &mut |node| {
        if result.is_ok() {
            result = internal::iter_subgraphs_mut(node).try_for_each(repair_graph);
        }
    });
    result?;
    if let Some(graph) = &mut proto.graph {
        let mut rename_count = 0;
        rename_shadowing_values(graph, &mut HashSet::new(), &mut rename_count);
    }
    internal::encode_unaligned(&proto)
}

/// Renames the subgraph values that shadow a name in `outer_names`, which is invalid in a saved
/// model. ONNX Runtime names the Cast after a float16 value by that value alone, so such names can
/// collide.
fn rename_shadowing_values(
    graph: &mut GraphProto,
    outer_names: &mut HashSet<Text>,
    rename_count: &mut usize,
) {
    let mut new_names = HashMap::new();
    for name in graph.node.iter().flat_map(|node| &node.output) {
        if !name.is_empty() && outer_names.contains(name) {
            *rename_count += 1;
            new_names.insert(name.clone(), Text::from(format!("{name}.dlferry.{rename_count}")));
        }
    }
    if !new_names.is_empty() {
        rename_values(graph, &new_names);
    }
    let local_names: Vec<Text> = graph.node.iter().flat_map(|node| node.output.clone()).collect();
    outer_names.extend(local_names.iter().cloned());
    for inner in graph.node.iter_mut().flat_map(internal::iter_subgraphs_mut) {
        rename_shadowing_values(inner, outer_names, rename_count);
    }
    for name in &local_names {
        outer_names.remove(name);
    }
}

fn rename_values(graph: &mut GraphProto, new_names: &HashMap<Text, Text>) {
    let rename_value = |name: &mut Text| {
        if let Some(new) = new_names.get(name) {
            *name = new.clone();
        }
    };
    let infos = graph.input.iter_mut().chain(&mut graph.output).chain(&mut graph.value_info);
    infos.filter_map(|info| info.name.as_mut()).for_each(rename_value);
    graph.initializer.iter_mut().filter_map(|tensor| tensor.name.as_mut()).for_each(rename_value);
    for node in &mut graph.node {
        node.input.iter_mut().chain(&mut node.output).for_each(rename_value);
        internal::iter_subgraphs_mut(node).for_each(|inner| rename_values(inner, new_names));
    }
}
