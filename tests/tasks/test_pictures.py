"""The forms in which a task or its data can give a picture."""

import base64
import gc
import io
import json
import pickle
from itertools import islice
from pathlib import Path

import numpy as np
import pytest
from matplotlib.figure import Figure
from PIL import Image, ImageFile

from tests.pictures import picture
from tests.scripts import play_problems, scripted
from text_env import Call, Problem, Simulation, Task, TextEnvError, tool
from text_env.endpoints.pictures import with_picture_parts
from text_env.records.picture import data_url, parts_of, pictures_in
from text_env.tasks.data.cells import BadCell
from text_env.tasks.data.chats.conversations import read_messages
from text_env.tasks.pictures import from_file, illustrated, read_picture

pytestmark = pytest.mark.usefixtures("in_tmp")
IMAGE = picture(0, (30, 20))


def encoded(image=IMAGE, kind="PNG", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


URL = data_url(encoded(), "png")


def shown(text):
    """Return a text's parts, with each picture as its pixels."""
    return [part if isinstance(part, str) else part.image().tobytes() for part in parts_of(text)]


def opening(row):
    task = Task(data=[row | {"answer": "a"}] * 2 + [{"question": f"Q{n}", "answer": "a"} for n in range(9)])
    return task.start(task.new_simulation(Problem("train", 0)), Problem("train", 0))


def user(*parts):
    return [{"role": "user", "content": list(parts)}]


TEXT = {"type": "text", "text": "Which?"}


@pytest.mark.parametrize(
    "row",
    [
        {"question": "Which?", "image": IMAGE},
        {"question": "Which?", "image": np.asarray(IMAGE)},
        {"question": "Which?", "images": [{"bytes": encoded(), "path": None}]},
        {"question": "Which?", "images": '["a b.png"]'},
        {"question": "Which?", "image": Path("a b.png")},
        {"question": "Which?", "image": URL},
        {"question": "<image>Which?", "image": "a b.png"},
        {"question": [IMAGE, "Which?"]},
        {"question": "Which?", "image": URL.split(",")[1]},
        {"question": "Which?", "image": "bare"},
        {"question": "Which?", "image": {"bytes": None, "path": "bare"}},
        {"prompt": user(np.asarray(IMAGE), "Which?")},
        {"messages": user({"type": "image", "image": np.asarray(IMAGE)}, TEXT)},
        {"prompt": user({"type": "image", "text": None}, TEXT), "images": [IMAGE]},
        {"prompt": user(TEXT), "image": IMAGE},
        {"messages": user({"type": "image", "image": IMAGE}, TEXT)},
        {"messages": user({"type": "image", "path": "a b.png"}, TEXT)},
        {"messages": user({"type": "image_url", "image_url": {"url": URL, "detail": "low"}}, TEXT)},
        {"messages": user({"type": "image", "source": {"type": "base64", "data": URL.split(",")[1]}}, TEXT)},
    ],
)
def test_each_form_of_a_row_shows_the_same_picture(row):
    IMAGE.save("a b.png")
    IMAGE.save("bare", "PNG")
    text = opening(row)
    gc.collect()
    assert shown(text) == [IMAGE.tobytes(), "Which?"]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"question": "Q", "image": "missing.png"}, "cannot be read.*missing.png"),
        ({"question": "Q", "image": "https://example.com/a.png"}, "never fetched"),
        ({"question": "Q", "image": b"no picture"}, "damaged, or is not one of"),
        ({"question": "Q", "image": Image.new("F", (2, 2))}, "Convert it to RGB"),
        ({"question": "Q", "image": IMAGE, "images": [IMAGE]}, "both 'image' and 'images'"),
        ({"question": "Q", "image": [[0, 1], [1, 0]]}, "of type list"),
        ({"question": "Which?", "messages": user({"type": "image", "path": "a.png"}, TEXT)}, "Choose one"),
        ({"question": "<image><image>Q", "image": IMAGE}, "places for 2 pictures.*has 1"),
        ({"messages": user({"type": "image"}, TEXT)}, "places for 1 pictures.*has 0"),
        ({"messages": [{"role": "system", "content": [IMAGE]}, *user(TEXT)]}, "only a user's message"),
    ],
)
def test_a_picture_that_cannot_be_shown_is_refused_with_its_row(row, message):
    IMAGE.save("a.png")
    with pytest.raises(TextEnvError, match=message):
        opening(row)


def test_a_path_in_a_file_begins_in_the_files_folder_and_the_picture_decides_the_split():
    Path("data").mkdir()
    for n in range(60):
        picture(n % 30).save(f"data/{n}.png")
    rows = [{"question": "Which?", "image": f"{n}.png", "answer": "a"} for n in range(60)]
    Path("data/rows.json").write_text(json.dumps(rows))
    task = Task(data=Path("data/rows.json").absolute())
    train, test = ({p.seed % 30 for p in islice(task.problems(split), 60)} for split in ("train", "test"))
    assert len(train) > len(test) > 0
    assert not train & test


@pytest.mark.parametrize("value", ["a.png", "file:///a.png", "http://localhost/a.png", "data:image/png,a"])
def test_a_request_can_name_no_file_and_no_url(value):
    IMAGE.save("a.png")
    with pytest.raises(BadCell, match="No URL or file is opened"):
        read_messages(user({"type": "image_url", "image_url": {"url": value}}), strict=False)


def test_a_picture_past_the_limit_is_refused_before_it_is_decoded(monkeypatch):
    data = encoded(Image.new("1", (5000, 5000)))
    monkeypatch.setattr(ImageFile.ImageFile, "load", lambda _: pytest.fail("It was decoded."))
    with pytest.raises(BadCell, match="5000x5000 pixels"):
        from_file(data)
    with pytest.raises(BadCell, match="5000x5000 pixels"):
        read_picture(Image.open(io.BytesIO(data)))
    with pytest.raises(BadCell, match="the limit is 20,000,000"):
        read_messages(user({"type": "input_image", "image_url": URL + "A" * 27_000_000}), strict=False)


def test_a_picture_is_shown_as_a_person_would_see_it():
    (exif := Image.Exif())[0x0112] = 6
    photo = from_file(encoded(kind="JPEG", exif=exif))
    assert (photo.width, photo.height) == photo.image().size == (20, 30)
    assert read_picture(Image.new("RGBA", (1, 1))).image().getpixel((0, 0)) == (255, 255, 255)
    deep = Image.fromarray(np.full((1, 1), 128 * 257, np.uint16))
    assert read_picture(deep).image().getpixel((0, 0)) == (128, 128, 128)
    assert read_picture(Figure((2, 1), 50)).image().size == (100, 50)


def test_a_label_means_a_picture_only_while_a_text_holds_it():
    text = illustrated(["A", picture(123)])
    label, sent = str(text)[1:], pickle.dumps(text)
    del text
    gc.collect()
    assert parts_of(label) == [label]
    assert shown(pickle.loads(sent)) == ["A", picture(123).tobytes()]


@pytest.mark.parametrize("tool_mode", ["thread", "process"])
def test_a_long_result_is_cut_but_keeps_its_pictures(tool_mode):
    class Camera(Simulation):
        def start(self, seed):
            return "Go."

        @tool
        def shoot(self, side: int):
            return ["x" * 50, Image.new("RGB", (side, side), "red"), "y" * 50]

    def policy(_):
        yield Call("shoot", {"side": 2})
        yield Call("shoot", {"side": 5000})

    options = {"max_tool_response": 40, "tool_mode": tool_mode}
    (episode,) = play_problems(Task(simulation=Camera), scripted(policy), [Problem("train", 0)], **options)
    gc.collect()
    assert shown(episode.calls[0].result) == ["x" * 37 + "...", b"\xff\0\0" * 4]
    assert episode.calls[1].error == "exception"


def test_an_endpoint_gets_a_results_picture_after_all_the_results():
    text = illustrated(["A", IMAGE])
    messages = [{"role": role, "content": text} for role in ("user", "tool")] + [
        {"role": "tool", "content": "B"}
    ]
    first, *results, last = with_picture_parts(messages)
    assert [result["content"] for result in results] == ["A(picture)", "B"]
    assert (last["role"], last["content"]) == ("user", first["content"][1:])
    assert base64.b64decode(last["content"][0]["image_url"]["url"].split(",")[1]) == pictures_in(text)[0].data
