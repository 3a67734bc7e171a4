//! Saves that overwrite a model or share its directory with other models.

use std::{
    fs,
    io::ErrorKind::NotFound,
    path::Path,
    sync::atomic::{AtomicBool, Ordering},
    thread,
};

use dlferry_bridge::{CopyPolicy::*, *};
use dlferry_codec::*;

use crate::{assert_fails, list_file_names, make_external_options, wire::*};

/// Builds a model whose weight bytes all equal `seed`. An odd `seed` also changes their offsets.
fn make_seeded_model(seed: u8) -> Model {
    let len = 2000 + 5000 * usize::from(seed % 2);
    let encode_weight = |name| {
        encode_field(
            5,
            encode_named_tensor(name, 2, &[len as i64], &encode_field(9, vec![seed; len])),
        )
    };
    let stored =
        [encode_model(&[encode_weight("a"), encode_weight("b")]), encode_int(5, seed.into())]
            .concat();
    Model::from_bytes(stored, ReadOptions::new()).unwrap()
}

fn save_seeded_model(seed: u8, path: &Path) -> Saved {
    make_seeded_model(seed).save(path, make_external_options()).unwrap()
}

/// Returns the seed of the model at `path`, and asserts that its weights match that seed.
#[track_caller]
fn read_seed(path: &Path) -> u8 {
    get_seed(&Model::open(path).unwrap())
}

#[track_caller]
fn get_seed(model: &Model) -> u8 {
    let seed = model.proto().model_version.unwrap() as u8;
    for weight in model.tensors() {
        let values = weight.to_tensor(IfNeeded).unwrap();
        assert!(values.as_bytes().unwrap().iter().all(|value| *value == seed));
    }
    seed
}

#[test]
fn repeated_save_writes_identical_files() {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("m.onnx");
    let read_contents =
        || ["m.onnx", "m.onnx.data"].map(|name| fs::read(directory.path().join(name)).unwrap());
    save_seeded_model(1, &path);
    let first = read_contents();
    for seed in [2, 3, 1] {
        assert_eq!(save_seeded_model(seed, &path).warnings(), [""; 0]);
        assert_eq!(list_file_names(directory.path()), ["m.onnx", "m.onnx.data"]);
        assert_eq!(read_seed(&path), seed);
    }
    assert!(read_contents() == first);
}

#[test]
fn opened_model_keeps_weights_after_overwrite() {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("m.onnx");
    let read_contents =
        || ["m.onnx", "m.onnx.data"].map(|name| fs::read(directory.path().join(name)).unwrap());
    save_seeded_model(1, &path);
    let first = read_contents();
    let opened = Model::open(&path).unwrap();
    for seed in [2, 3] {
        assert_eq!(save_seeded_model(seed, &path).warnings(), [""; 0]);
    }
    opened.save(&path, SaveOptions::new()).unwrap();
    drop(opened);
    assert!(read_contents() == first);
}

/// A model in another directory may reference the data file, and no save can detect that.
#[test]
fn save_without_external_data_keeps_old_data_file() {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("m.onnx");
    let data_file = save_seeded_model(1, &path).data_file().unwrap().to_owned();
    let expected = fs::read(&data_file).unwrap();
    make_seeded_model(2).save(&path, SaveOptions::new()).unwrap();
    assert!(fs::read(data_file).unwrap() == expected);
    assert_eq!(read_seed(&path), 2);
}

#[test]
fn save_uses_numbered_data_file_if_a_copy_references_the_default() {
    for name in ["backup.onnx", "m.onnx.bak", "best.pb", "z", "old.data", "old.npy", "old.json"] {
        let directory = tempfile::tempdir().unwrap();
        let (path, copy) = (directory.path().join("m.onnx"), directory.path().join(name));
        save_seeded_model(1, &path);
        fs::copy(&path, &copy).unwrap();
        for seed in 2..5 {
            let saved = save_seeded_model(seed, &path);
            assert_eq!(saved.data_file().unwrap(), directory.path().join("m.onnx.1.data"));
            assert!(saved.warnings()[0].contains("m.onnx.data is in use by"));
            assert!(saved.warnings()[0].ends_with(name));
            assert_eq!([read_seed(&copy), read_seed(&path)], [1, seed]);
        }
        fs::remove_file(copy).unwrap();
        assert_eq!(
            save_seeded_model(5, &path).data_file().unwrap(),
            directory.path().join("m.onnx.data")
        );
    }
}

#[test]
fn save_finds_every_copy_in_large_directory() {
    let directory = tempfile::tempdir().unwrap();
    for number in 0..3000 {
        fs::write(directory.path().join(format!("{number}.txt")), "").unwrap();
    }
    // The order of a listing depends on the names, so there are several copies.
    let path = directory.path().join("m.onnx");
    let copies = ["a", "previous.bin", "z.old", "7"].map(|name| directory.path().join(name));
    for (seed, copy) in (1..).zip(&copies) {
        save_seeded_model(seed, &path);
        fs::copy(&path, copy).unwrap();
    }
    save_seeded_model(5, &path);
    assert_eq!(copies.map(|copy| read_seed(&copy)), [1, 2, 3, 4]);
}

#[test]
fn save_keeps_data_file_of_copied_tensor_and_sequence() {
    let directory = tempfile::tempdir().unwrap();
    let (path, copy) = (directory.path().join("t.pb"), directory.path().join("copy"));
    let tensor = Value::from(Tensor::from_vec(vec![7u8; 2000], &[2000]).unwrap());
    for value in [tensor.clone(), Value::Sequence(vec![tensor])] {
        let file = ValueFile::new("t", &value, &ValueType::Unknown).unwrap();
        let first = file.save(&path, make_external_options()).unwrap();
        fs::copy(&path, &copy).unwrap();
        assert_ne!(
            file.save(&path, make_external_options()).unwrap().data_file(),
            first.data_file()
        );
    }
}

#[test]
fn save_finds_copy_with_many_top_level_fields() {
    let directory = tempfile::tempdir().unwrap();
    let (path, copy) = (directory.path().join("m.onnx"), directory.path().join("z"));
    save_seeded_model(1, &path);
    let metadata = encode_field(14, [encode_field(1, "key"), encode_field(2, "value")].concat())
        .repeat(10_000);
    fs::write(&copy, [metadata, fs::read(&path).unwrap()].concat()).unwrap();
    save_seeded_model(2, &path);
    assert_eq!([read_seed(&copy), read_seed(&path)], [1, 2]);
}

#[test]
fn save_ignores_staged_manifest_of_killed_save() {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("m.onnx");
    save_seeded_model(1, &path);
    fs::rename(&path, directory.path().join(".dlferry-abc123.tmp")).unwrap();
    assert_eq!(
        save_seeded_model(2, &path).data_file().unwrap(),
        directory.path().join("m.onnx.data")
    );
}

#[test]
fn save_finds_references_in_irregular_models() {
    let directory = tempfile::tempdir().unwrap();
    let (path, copy) = (directory.path().join("m.onnx"), directory.path().join("copy.onnx"));
    let data = directory.path().join("m.onnx.data");
    save_seeded_model(1, &path);
    let (stored, weights) = (fs::read(&path).unwrap(), fs::read(&data).unwrap());
    let opset_and_mistyped_field = [encode_field(8, encode_int(2, 21)), encode_int(6, 1)].concat();
    let mut irregular_models = vec![[stored, opset_and_mistyped_field].concat()];
    let indirect_path = directory.path().join("..").join(directory.path().file_name().unwrap());
    for location in [&data, &indirect_path.join("m.onnx.data")] {
        let entry =
            [encode_field(1, "location"), encode_field(2, location.to_str().unwrap())].concat();
        let external = [encode_field(13, entry), encode_int(14, 1)].concat();
        irregular_models
            .push(encode_model(&[encode_field(5, encode_named_tensor("a", 2, &[1], &external))]));
    }
    for irregular_model in irregular_models {
        fs::write(&copy, irregular_model).unwrap();
        assert_eq!(save_seeded_model(2, &path).warnings().len(), 1);
        assert!(fs::read(&data).unwrap() == weights);
    }
}

#[test]
fn save_rejects_data_file_of_sibling_model_as_target() {
    let directory = tempfile::tempdir().unwrap();
    let tensor = Tensor::from_vec(vec![7u8], &[1]).unwrap();
    let shard = "w-00001-of-00001.safetensors";
    for name in ["weights.pb", "weights.bin", "sibling.safetensors", shard] {
        let external = [
            encode_field(13, [encode_field(1, "location"), encode_field(2, name)].concat()),
            encode_int(14, 1),
        ];
        let referencing_model =
            encode_model(&[encode_field(5, encode_named_tensor("a", 2, &[1], &external.concat()))]);
        let path = directory.path().join(name);
        fs::write(directory.path().join("sibling.onnx"), referencing_model).unwrap();
        // The first payload happens to be valid protobuf.
        for contents in [0.1f32.to_le_bytes().repeat(10_000), b"weights".to_vec()] {
            fs::write(&path, contents).unwrap();
            let result = save_tensor(&tensor, &path, "a");
            assert_fails(result, ErrorKind::InvalidArgument, &[name, "sibling.onnx"]);
        }
    }
    save_tensor(&tensor, directory.path().join("w.safetensors.index.json"), "a").unwrap();
    assert_eq!(fs::read(directory.path().join(shard)).unwrap(), b"weights");
}

#[test]
fn save_detects_sibling_model_with_json_prefix() {
    let make_weights =
        |value: u8| Weights::new([("a", Tensor::from_vec(vec![value], &[1]).unwrap())]);
    let shard = "w-00001-of-00001.safetensors";
    let external = [
        encode_field(13, [encode_field(1, "location"), encode_field(2, shard)].concat()),
        encode_int(14, 1),
    ];
    let referencing_model =
        encode_model(&[encode_field(5, encode_named_tensor("a", 2, &[1], &external.concat()))]);
    let whole_index = encode_field(1, format!("{:123}", r#""weight_map":{}}"#));
    for start in [b"{|".to_vec(), b" {".to_vec(), encode_field(1, "n".repeat(123)), whole_index] {
        let directory = tempfile::tempdir().unwrap();
        let (path, shard) = (directory.path().join("w.index.json"), directory.path().join(shard));
        make_weights(1).unwrap().save(&path).unwrap();
        let before = fs::read(&shard).unwrap();
        fs::write(directory.path().join("m.onnx"), [&start[..], &referencing_model].concat())
            .unwrap();
        make_weights(2).unwrap().save(&path).unwrap();
        assert_eq!(fs::read(&shard).unwrap(), before, "{start:?}");
    }
}

#[test]
fn save_keeps_data_file_of_input() {
    let directory = tempfile::tempdir().unwrap();
    let (path, input) = (directory.path().join("m.onnx"), directory.path().join("original"));
    save_seeded_model(1, &path);
    fs::rename(&path, &input).unwrap();
    let mut model = Model::open(&input).unwrap();
    model.proto_mut().graph.as_mut().unwrap().initializer.remove(0);
    model.save(&path, SaveOptions::new()).unwrap();
    assert_eq!([read_seed(&input), read_seed(&path)], [1, 1]);
    let result = model.save(directory.path().join("m.onnx.data"), SaveOptions::new());
    assert_fails(result, ErrorKind::InvalidArgument, &["overwrite the weights of", "original"]);
}

#[test]
fn repeated_saves_with_rotating_backup_do_not_accumulate_files() {
    let directory = tempfile::tempdir().unwrap();
    let (path, backup) = (directory.path().join("m.onnx"), directory.path().join("backup"));
    save_seeded_model(0, &path);
    for seed in 1..6 {
        fs::copy(&path, &backup).unwrap();
        save_seeded_model(seed, &path);
        assert_eq!([read_seed(&backup), read_seed(&path)], [seed - 1, seed]);
    }
    assert_eq!(
        list_file_names(directory.path()),
        ["backup", "m.onnx", "m.onnx.1.data", "m.onnx.data"]
    );
}

#[test]
fn save_keeps_data_file_of_hard_linked_model() {
    let directory = tempfile::tempdir().unwrap();
    let (path, backup) = (directory.path().join("m.onnx"), directory.path().join("backup"));
    save_seeded_model(1, &path);
    fs::hard_link(&path, &backup).unwrap();
    save_seeded_model(2, &path);
    assert_eq!([read_seed(&backup), read_seed(&path)], [1, 2]);
}

#[test]
fn concurrent_saves_expose_only_complete_models() {
    let directory = tempfile::tempdir().unwrap();
    let (path, is_done) = (&directory.path().join("m.onnx"), AtomicBool::new(false));
    save_seeded_model(0, path);
    thread::scope(|scope| {
        scope.spawn(|| {
            while !is_done.load(Ordering::Relaxed) {
                match Model::open(path) {
                    // Windows renames an open file before replacing it, so the path is briefly
                    // absent.
                    Err(error) if cfg!(windows) && error.kind() == ErrorKind::Io(NotFound) => {}
                    opened => _ = get_seed(&opened.unwrap()),
                }
            }
        });
        let writers = [1, 2, 3].map(|seed| {
            scope.spawn(move || (0..30).for_each(|_| drop(save_seeded_model(seed, path))))
        });
        let results = writers.map(|writer| writer.join());
        is_done.store(true, Ordering::Relaxed);
        assert!(results.iter().all(|result| result.is_ok()));
    });
    assert_ne!(read_seed(path), 0);
    assert_eq!(list_file_names(directory.path()), ["m.onnx", "m.onnx.data"]);
}

#[test]
fn save_rejects_extension_of_other_format() {
    let directory = tempfile::tempdir().unwrap();
    for name in ["w.safetensors", "w.NPY", "w.npz", "w.safetensors.index.json"] {
        let saved = make_seeded_model(1).save(directory.path().join(name), make_external_options());
        assert_fails(saved, ErrorKind::InvalidArgument, &[name, "use .onnx or .pb"]);
    }
    assert_eq!(list_file_names(directory.path()), [""; 0]);
    save_seeded_model(1, &directory.path().join("m.pb"));
    assert!(Weights::open(directory.path().join("m.pb")).unwrap().names().eq(["a", "b"]));
}

#[cfg(unix)]
mod unix {
    use std::os::unix::fs::{MetadataExt, PermissionsExt, symlink};

    use super::*;

    #[test]
    fn data_file_has_one_link_and_model_permissions() {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("m.onnx");
        make_seeded_model(1).save(&path, SaveOptions::new()).unwrap();
        for mode in [0o600, 0o664] {
            fs::set_permissions(&path, fs::Permissions::from_mode(mode)).unwrap();
            for file in [save_seeded_model(2, &path).data_file().unwrap(), &path] {
                let metadata = file.metadata().unwrap();
                assert_eq!((metadata.mode() & 0o777, metadata.nlink()), (mode, 1));
            }
        }
    }

    #[test]
    #[cfg(target_os = "linux")]
    fn save_keeps_shards_if_a_sibling_file_is_unreadable() {
        let directory = tempfile::tempdir().unwrap();
        let save_checkpoint = |value: u8| {
            let tensor = Tensor::from_vec(vec![value], &[1]).unwrap();
            save_tensor(&tensor, directory.path().join("w.index.json"), "t").unwrap()
        };
        let shard = save_checkpoint(1).shards()[0].clone();
        let expected = fs::read(&shard).unwrap();
        // This is a regular file whose reads fail with EIO.
        symlink("/proc/self/mem", directory.path().join("copy")).unwrap();
        assert!(save_checkpoint(2).warnings()[0].contains("copy, which cannot be checked"));
        assert_eq!(fs::read(shard).unwrap(), expected);
    }

    #[test]
    #[cfg(target_os = "linux")]
    fn save_opens_other_files_only_to_replace_data_file() {
        use std::io::Read;

        use rustix::fs::inotify;

        let directory = tempfile::tempdir().unwrap();
        let to_path = |name| directory.path().join(name);
        save_seeded_model(1, &to_path("other.onnx"));
        let watcher = inotify::init(inotify::CreateFlags::NONBLOCK).unwrap();
        inotify::add_watch(&watcher, to_path("other.onnx"), inotify::WatchFlags::OPEN).unwrap();
        let mut events = fs::File::from(watcher);
        let mut was_opened = || events.read(&mut [0; 256]).is_ok();

        let tensor = Tensor::from_vec(vec![7u8], &[1]).unwrap();
        save_seeded_model(2, &to_path("m.onnx"));
        save_tensor(&tensor, to_path("s.safetensors.index.json"), "t").unwrap();
        // An existing `.safetensors` file could be a data file, so only a new one is saved here.
        save_tensor(&tensor, to_path("t.safetensors"), "t").unwrap();
        for _ in 0..2 {
            make_seeded_model(3).save(to_path("m.onnx"), SaveOptions::new()).unwrap();
            for name in ["t.pb", "t.npy", "t.npz"] {
                save_tensor(&tensor, to_path(name), "t").unwrap();
            }
        }
        assert!(!was_opened());
        save_seeded_model(4, &to_path("m.onnx"));
        assert!(was_opened());
    }

    /// These locations resolve to the data file under a different name, as another case or Unicode
    /// form would.
    #[test]
    fn save_keeps_data_file_that_is_referenced_under_another_name() {
        for location in ["alias", "directory/m.onnx.data", "hard_link"] {
            let directory = tempfile::tempdir().unwrap();
            let to_path = |name| directory.path().join(name);
            save_seeded_model(1, &to_path("m.onnx"));
            symlink("m.onnx.data", to_path("alias")).unwrap();
            symlink(".", to_path("directory")).unwrap();
            fs::hard_link(to_path("m.onnx.data"), to_path("hard_link")).unwrap();
            let entry =
                encode_field(13, [encode_field(1, "location"), encode_field(2, location)].concat());
            let weight = encode_named_tensor("a", 2, &[1], &[entry, encode_int(14, 1)].concat());
            fs::write(to_path("other"), encode_model(&[encode_field(5, weight)])).unwrap();
            let saved = save_seeded_model(2, &to_path("m.onnx"));
            assert_eq!(saved.data_file().unwrap(), to_path("m.onnx.1.data"), "{location}");
        }
    }

    #[test]
    fn save_to_symlink_keeps_link_target() {
        for link_target in ["v1.onnx", "blob", "store/m.onnx"] {
            let directory = tempfile::tempdir().unwrap();
            fs::create_dir(directory.path().join("store")).unwrap();
            let (path, link_target) =
                (directory.path().join("m.onnx"), directory.path().join(link_target));
            let data = directory.path().join("m.onnx.data");
            save_seeded_model(1, &path);
            fs::rename(&path, &link_target).unwrap();
            symlink(&link_target, &path).unwrap();
            if link_target.with_file_name("m.onnx.data") != data {
                fs::rename(&data, link_target.with_file_name("m.onnx.data")).unwrap();
                symlink("store/m.onnx.data", &data).unwrap();
            }
            for seed in [2, 3] {
                save_seeded_model(seed, &path);
                assert_eq!([read_seed(&link_target), read_seed(&path)], [1, seed]);
            }
        }
    }

    #[test]
    fn save_ignores_sibling_symlink_to_target() {
        let directory = tempfile::tempdir().unwrap();
        let (path, latest) =
            (directory.path().join("m.onnx"), directory.path().join("latest.onnx"));
        save_seeded_model(1, &path);
        symlink("m.onnx", &latest).unwrap();
        save_seeded_model(2, &path);
        assert_eq!(read_seed(&latest), 2);
        assert_eq!(list_file_names(directory.path()), ["latest.onnx", "m.onnx", "m.onnx.data"]);
    }
}

/// Names that differ in case are one file on Windows and two on Linux. Both must keep all weights.
#[test]
fn save_to_case_variant_path_keeps_data_file_of_copy() {
    for copy in ["backup.onnx", "m.onnx.bak", "old"] {
        for keeps_original in [true, false] {
            let directory = tempfile::tempdir().unwrap();
            let to_path = |name| directory.path().join(name);
            save_seeded_model(1, &to_path("m.onnx"));
            fs::copy(to_path("m.onnx"), to_path(copy)).unwrap();
            if !keeps_original {
                fs::remove_file(to_path("m.onnx")).unwrap();
            }
            for seed in [2, 3] {
                save_seeded_model(seed, &to_path("M.onnx"));
                assert_eq!((read_seed(&to_path("M.onnx")), read_seed(&to_path(copy))), (seed, 1));
            }
        }
    }
}

#[test]
#[cfg(windows)]
fn save_to_case_variant_path_replaces_same_files() {
    let directory = tempfile::tempdir().unwrap();
    let to_path = |name| directory.path().join(name);
    save_seeded_model(1, &to_path("m.onnx"));
    assert_eq!(save_seeded_model(2, &to_path("M.ONNX")).warnings(), [""; 0]);
    assert_eq!(list_file_names(directory.path()).len(), 2);
    for model in [make_seeded_model(3), Model::open(to_path("m.onnx")).unwrap()] {
        let result = model.save(to_path("M.ONNX.DATA"), SaveOptions::new());
        assert_fails(result, ErrorKind::InvalidArgument, &["overwrite the weights"]);
    }
    assert_eq!(read_seed(&to_path("m.onnx")), 2);
}
