"""Files and folders of other frameworks are named, from the bytes that their writers start with."""

import io
import zipfile

import pytest

import tensorgraft as tg

HDF5 = b"\x89HDF\r\n\x1a\n" + bytes(100)
ONNX = b"\x08\x08\x12\x07pytorch\x1a\x052.1.0:\x10" + bytes(16)


def keras():
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        archive.writestr("metadata.json", '{"keras_version": "3.3.3"}')
        archive.writestr("config.json", "{}")
        archive.writestr("model.weights.h5", HDF5)
    return buffer.getvalue()


@pytest.mark.parametrize(
    ("name", "data", "what"),
    [
        ("model.onnx", ONNX, "ONNX"),
        ("model.keras", keras(), "Keras"),
        ("tf_model.h5", HDF5, "Keras"),
        ("model.tflite", b"\x1c\0\0\0TFL3\x14\0", "TensorFlow Lite"),
        ("flax_model.msgpack", b"\x81\xa6params\x82", "Flax"),
        ("ggml-tiny.bin", b"lmgg\x99\xca\0\0", "GGML"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_foreign_file_is_named_by_content_alone_or_in_a_folder(tmp_path, name, data, what):
    (tmp_path / name).write_bytes(data)
    for source in (data, tmp_path / name, tmp_path):
        with pytest.raises(tg.FormatError, match=f"is an? {what}.* does not read"):
            tg.open(source)


@pytest.mark.parametrize(
    ("name", "what"),
    [
        ("_CHECKPOINT_METADATA", "Orbax"),
        ("1000/params/manifest.ocdbt", "Orbax"),
        ("saved_model.pb", "SavedModel"),
    ],
)
def test_a_foreign_folder_is_named(tmp_path, cli, name, what):
    (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / name).write_text("{}")
    assert what in cli("ls", tmp_path, code=2).text
