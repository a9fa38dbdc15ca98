"""The charts of the Custom Scalars tab.

TensorBoard gives all of a run's curves one colour and no legend. So curves share a chart only when
one is the other's limit.
"""

import re
from collections.abc import Collection

from keras_gapctl.dashboard.events import Layout

_GAME, _CONTROL = "Is the game converging?", "What is the controller doing?"
_QUALITY, _OTHER = "How good are the samples?", "Other logs"
_PAGE: Layout = {
    _GAME: {
        "Discounted gap, and any thresholds": ["gap/discounted$", "control/gap_"],
        "Diversity of the samples, as a share of the data's": ["samples/diversity$"],
        "Generator's half of the gap": ["gap/generator_half$"],
        "Discriminator's half of the gap": ["gap/discriminator_half$"],
        "Gap": ["gap/gap$"],
        "Generator's loss": ["loss/generator$"],
        "Discriminator's loss": ["loss/discriminator$"],
    },
    _CONTROL: {
        "Generator's rate": ["rate/generator$"],
        "Discriminator's rate": ["rate/discriminator$"],
        "Discriminator's lead, and the lead that is wanted": ["control/lead"],
        "Generator's travel and its budget": ["control/generator_(travel|budget)$"],
        "Discriminator's travel and its budget": ["control/discriminator_(travel|budget)$"],
        "Strength of augmentation": ["control/augmentation$"],
        "Steps in the weight average": ["control/average_horizon$"],
        **{
            f"{player}asked and applied rate".capitalize(): [
                f"critical/{player.replace(' ', '_')}(asked|applied)_learning_rate$"
            ]
            for player in ("", "generator ", "discriminator ")
        },
    },
    _QUALITY: {
        "Fréchet distance": ["quality/frechet_distance$"],
        "Phase of the stream": ["stream/phase$"],
    },
    _OTHER: {},
}
_SECTION_OF_GROUP = {"gap": _GAME, "control": _CONTROL, "critical": _CONTROL, "quality": _QUALITY}


def create_layout(tags: Collection[str], verdict: str = "") -> Layout:
    """The page for these tags: no empty chart, and one of its own for each tag that has none.

    A verdict heads the page, as the title of an empty section.
    """
    page: dict[str, dict[str, list[str]]] = {section: {} for section in _PAGE}
    unplaced = set(tags)
    for section, charts in _PAGE.items():
        for title, patterns in charts.items():
            if matched := {tag for tag in tags if any(re.match(p, tag) for p in patterns)}:
                page[section][title] = patterns
                unplaced -= matched
    for tag in sorted(unplaced):
        group, _, name = tag.rpartition("/")
        title = name.replace("_", " ").capitalize()
        page[_SECTION_OF_GROUP.get(group, _OTHER)][title] = [f"{re.escape(tag)}$"]
    heading: Layout = {verdict: {}} if verdict else {}
    return {**heading, **{section: charts for section, charts in page.items() if charts}}
