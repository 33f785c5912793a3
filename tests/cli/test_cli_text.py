"""`halfstep train` reads the same text from any ordinary file, and refuses what is not text."""

import gzip
import json
import os
import random
import struct
import subprocess
import sys
import threading
import tracemalloc
import unicodedata

import pytest
import torch

from halfstep._cli import main, text
from halfstep._cli.batches import MIN_BYTES, Batches
from halfstep._cli.errors import UserError

PROSE = {
    "english": "She said, “It\u2019s £5 for the café\u2019s best tea” — and then she left the room.\n",
    "french": "Le garçon était déjà à la fenêtre, où il regardait la forêt et les élèves près de l'église.\n",
    "german": "Über den Dächern der Straße zogen die Vögel nach Süden, während die Bäume müde rauschten.\n",
    "spanish": "¿Dónde está el niño? Mañana irá a la estación con su tío, que también compró un periódico.\n",
    "loanwords": "The naïve señor ordered a crème brûlée in Zürich, and then wrote a résumé in São Paulo.\n",
    "polish": "Wczoraj poszliśmy nad rzekę, gdzie łąki są zielone, a źródło płynie wśród drzew już od lat.\n",
    "russian": "Вечером мы долго гуляли по старому городу и говорили про то, как быстро проходит лето.\n",
    "japanese": "昨日は友達と一緒に図書館へ行って、新しい本を三冊借りました。とても楽しい一日でした。\n",
    "chinese": "昨天我们一起去了图书馆。那里有很多学生在看书。我们也借了几本关于中国历史的书。\n",
}
MIXED = "".join(PROSE.values()) * 3 + "A clef: \U0001d11e\n"


@pytest.fixture
def prepared(tmp_path):
    def prepare(*contents, encoding=None):
        paths = [tmp_path / f"{index}.txt" for index in range(len(contents))]
        for path, content in zip(paths, contents):
            path.write_bytes(content)
        return text.prepare([str(path) for path in paths], tmp_path, encoding).read_bytes().decode()

    return prepare


@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("mark", ["", "\ufeff"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
def test_unicode_forms_give_the_same_text(prepared, encoding, mark, ending):
    assert prepared((mark + MIXED.replace("\n", ending)).encode(encoding)) == MIXED


@pytest.mark.parametrize(
    ("language", "encoding"),
    [
        ("english", "cp1252"),
        ("french", "latin-1"),
        ("german", "cp1252"),
        ("spanish", "cp1252"),
        ("loanwords", "cp1252"),
        ("japanese", "utf-16-le"),
    ],
)
def test_other_encodings_are_guessed_aloud(prepared, capsys, language, encoding):
    prose = PROSE[language] * 12
    assert prepared(prose.encode(encoding)) == prose
    assert "guessed the encoding" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("language", "encoding"),
    [
        ("french", "mac_roman"),
        ("polish", "cp1250"),
        ("polish", "iso8859_2"),
        ("russian", "cp1251"),
        ("russian", "koi8-r"),
        ("japanese", "shift_jis"),
        ("chinese", "gbk"),
    ],
)
def test_a_named_encoding_is_used_without_a_guess(prepared, capsys, language, encoding):
    prose = PROSE[language] * 12
    assert prepared(prose.encode(encoding), encoding=encoding) == prose
    assert capsys.readouterr().out == ""


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
@pytest.mark.parametrize("word", ["café", "it\u2019s", "£5", "Straße", "°C"])
def test_one_accent_among_tables_and_code_is_enough(prepared, word, encoding):
    filler = "| `x[0]` | {a: b} | <!-- charset=koi8-r --> | The row says little. |\n" * 40
    prose = f"{filler}{word}\n{filler}"
    assert prepared(prose.encode(encoding)) == prose


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("line", ["昨天我们一起去了图书馆。", "a \U0001f600 "], ids=["no ascii", "surrogates"])
def test_the_sample_may_end_anywhere_in_a_character(prepared, line, encoding):
    for shift in range(7):
        prose = "x" * shift + line * 20_000 + "\n"
        assert prepared(("\ufeff" + prose).encode(encoding)) == prose


def test_only_bytes_that_do_not_decode_count_as_damage(prepared, capsys):
    prose = "A lost \ufffd letter.\n" * 50
    assert prepared(b"\xff" + prose.encode(), encoding="utf-8") == "\ufffd" + prose
    assert "1 unreadable" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("content", "encoding", "message"),
    [
        (PROSE["french"].encode("cp1252") * 12, "utf-8", r"does not decode as utf-8 \(\d+ of"),
        (MIXED.encode("utf-16-le"), "utf-16", "does not decode as utf-16"),
        (PROSE["russian"].encode("cp1251") * 12, None, "name its encoding with --encoding"),
        (gzip.compress(MIXED.encode(), mtime=0), "latin-1", "binary data"),
    ],
    ids=["wrong name", "no byte order", "no guess", "binary"],
)
def test_a_file_that_does_not_fit_its_encoding_is_refused(prepared, content, encoding, message):
    with pytest.raises(UserError, match=message):
        prepared(content, encoding=encoding)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["a.txt", "--encoding", "klingon"], "unknown text encoding 'klingon'"),
        (["a.txt", "--encoding", "base64"], "unknown text encoding 'base64'"),
        (["a.txt", "--encoding", ""], "unknown text encoding ''"),
        (["--encoding", "utf-8"], "none is given"),
        (["a.txt", "--seed", "1", "b.txt", "--sed"], "unrecognized arguments: --sed ("),
    ],
)
def test_a_mistaken_flag_is_named(tmp_path, capsys, flags, message):
    assert main(["train", "--out", str(tmp_path), *flags]) == 2
    assert message in capsys.readouterr().err


def test_files_may_follow_flags(monkeypatch):
    started = []
    monkeypatch.setattr("halfstep._cli.launch.start", started.append)
    main(["train", "a.txt", "--seed", "1", "b.txt", "--resume", "c.txt", "--", "-d.txt"])
    assert [(run.texts, run.seed) for run in started] == [(["a.txt", "b.txt", "c.txt", "-d.txt"], 1)]


@pytest.mark.slow
def test_a_run_in_a_named_encoding_resumes_on_several_ranks(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "polish.txt").write_bytes(PROSE["polish"].encode("cp1250") * 12)
    train = ["train", "polish.txt", "--layers", "1", "--width", "8", "--precision", "fp32", "--out", "run", "--resume"]
    assert main([*train, "--steps", "1", "--encoding", "cp1250"]) == 0
    assert main([*train, "--steps", "2", "--encoding", "iso8859_2"]) == 2
    assert "other text" in capsys.readouterr().err

    command = [sys.executable, "-m", "halfstep", *train, "--steps", "2", "--encoding", "cp1250", "--nproc", "2"]
    done = subprocess.run(command, env=os.environ | {"CUDA_VISIBLE_DEVICES": ""}, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "resuming from" in done.stdout
    assert [json.loads(row)["step"] for row in (tmp_path / "run/metrics.jsonl").read_text().splitlines()] == [1, 2]


def test_separate_accents_give_the_same_text(prepared):
    assert prepared(unicodedata.normalize("NFD", MIXED).encode()) == MIXED


def test_a_code_page_is_found_after_megabytes_of_ascii(prepared):
    prose = "Nothing but plain words.\n" * 100_000 + PROSE["french"]
    assert prepared(prose.encode("cp1252")) == prose


def test_characters_and_line_ends_survive_chunk_boundaries(prepared):
    prose = "é語x\n" * 400_000
    assert prepared(prose.replace("\n", "\r\n").encode()) == prose


def test_utf8_cut_inside_a_character_stays_utf8(prepared, capsys):
    assert prepared((MIXED + "語").encode()[:-1]) == MIXED + "\ufffd\n"
    assert "1 unreadable" in capsys.readouterr().out


def test_files_are_joined_in_order_each_ending_its_last_line(prepared):
    assert prepared(b"first", MIXED.encode("utf-16"), b"last\r\n") == f"first\n{MIXED}last\n"


def test_a_pipe_is_read(tmp_path):
    pipe = tmp_path / "pipe"
    os.mkfifo(pipe)
    threading.Thread(target=pipe.write_bytes, args=[MIXED.encode("utf-16")], daemon=True).start()
    assert text.prepare([str(pipe)], tmp_path).read_bytes() == MIXED.encode()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        ("\ufeff \r\n".encode("utf-16-le"), "is empty"),
        (b"x" * (MIN_BYTES - 2) + b"\n", "too short"),
        (bytes(5000), "not text"),
        (random.Random(0).randbytes(5000), "not text"),
        (gzip.compress(MIXED.encode()), "not text"),
        (struct.pack("2000f", *range(2000)), "not text"),
        (struct.pack("2000H", *(index % 300 for index in range(2000))), "not text"),
    ],
    ids=["empty", "blank", "short", "zeros", "random", "gzip", "floats", "token ids"],
)
def test_what_is_not_enough_text_is_refused(prepared, content, message):
    with pytest.raises(UserError, match=message):
        prepared(content)


def test_a_large_file_is_never_held_in_memory(tmp_path):
    large = tmp_path / "large.txt"
    with large.open("wb") as file:
        for _ in range(64):
            file.write(b"Sixteen bytes.\r\n" * 2**16)
    tracemalloc.start()
    try:
        with text.prepare([str(large)], tmp_path).open("rb") as file:
            batches = Batches(file, torch.device("cpu"))
            batches.micro_batches(seed=0, step=1, rank=0, ranks=1, accumulate=1)
            batches.held_out()
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert batches.size == 64 * 15 * 2**16
    assert peak < 16 * 2**20
