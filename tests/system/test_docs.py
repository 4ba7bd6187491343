import re
import tomllib
from pathlib import Path

from inferq_shared.settings import ModelSettings, Settings

ROOT = Path(__file__).parents[2]
PAGES = {path: path.read_text("utf-8") for path in [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]}


def test_every_setting_is_documented():
    page = PAGES[ROOT / "docs/configuration.md"]
    assert [name for name in {**Settings.model_fields, **ModelSettings.model_fields} if f"`{name}`" not in page] == []


def test_every_example_configuration_is_valid():
    examples = [example for text in PAGES.values() for example in re.findall(r"```toml\n(.*?)```", text, re.DOTALL)]
    assert len(examples) > 4
    assert all(Settings.model_validate(tomllib.loads(example)).models for example in examples)


def test_every_test_that_a_guarantee_names_exists():
    tests = "".join(path.read_text("utf-8") for path in (ROOT / "tests").rglob("test_*.py"))
    names = re.findall(r"`(test_\w+)`", PAGES[ROOT / "docs/guarantees.md"])
    assert [name for name in names if f"def {name}(" not in tests] == []


def test_every_link_leads_to_a_file_and_a_heading():
    for page, text in PAGES.items():
        for path, _, anchor in (link.partition("#") for link in re.findall(r"\]\((?!http)([^)]+)\)", text)):
            target = (page.parent / path) if path else page
            assert target.is_file(), (page.name, path)
            if anchor:
                headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
                assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings], (
                    page.name,
                    path,
                    anchor,
                )
