"""How people and their tools spell splits, missing labels, columns and kinds of file."""

import re
from typing import NamedTuple


def _table(**groups: str) -> dict[str, str]:
    return {spelling: meaning for meaning, text in groups.items() for spelling in text.split()}


SPLIT_NAMES = _table(train="train training", val="val valid validation", test="test testing")
# These also mean other things, so a folder by such a name only fills a role that is still free.
OTHER_SPLIT_NAMES = _table(
    train="tr trn trainval fit learn learning entrenamiento treino entraînement apprentissage",
    val="va dev devel validate publictest validación validação validierung",
    test="te tst eval evaluation holdout heldout privatetest prueba teste",
)
# Held-out parts that could have either role, so the user must say which.
HELD_OUT_NAMES = {"query", "gallery", "probe", "inference", "predict", "public", "private", "ood"}
LABELLED_NAMES = {"labelled", "labeled"}
UNLABELLED_NAMES = {
    *("unlabelled", "unlabeled", "nolabel", "nolabels", "notlabelled", "notlabeled", "unsup"),
    *("unannotated", "untagged"),
}
# Words that may stand beside a split's name without changing its meaning, as in use_for_training.
NEUTRAL_WORDS = {
    *("is", "in", "for", "of", "use", "used", "flag", "mask", "fold", "split", "set", "data"),
    *("image", "images", "img", "sample", "row", "pool", "extra", "part"),
}
FLAGS = _table(yes="true t yes y 1 x wahr ja vrai oui", no="false f no n 0 falsch nein faux non")

# What pandas, R, NumPy, SQL, Stata, spreadsheets and PyTorch write where there is no label. Case
# counts: "Na" is sodium.
MISSING_SYMBOLS = {"?", "-", "--", ".", "[]", "\N{EN DASH}", "\N{EM DASH}"}
MISSING = MISSING_SYMBOLS | {
    *("", "NA", "N/A", "N/a", "n/a", "N.A.", "n.a.", "<NA>", "NaN", "nan", "NAN", "-nan", "NaT"),
    *("NULL", "Null", "null", "(null)", "\\N", "(blank)", "__ignore__"),
    *("#N/A", "#NA", "#NV", "#NULL!", "#VALUE!", "#REF!", "#NAME?", "#DIV/0!"),
    *("-1", "-9", "-99", "-100", "-999", "-9999", str(-(2**31)), str(-(2**63))),
}
# -1 in an unsigned type, and the usual codes for "ignore". They may also be a class's number.
MISSING_CODES = {"255", "999", "9999", "65535", str(2**32 - 1)}
# As often a class of its own as a missing label.
DOUBTFUL = {
    *("none", "unknown", "unk", "missing", "undefined", "unassigned", "na", "nil", "tbd", "todo"),
    *("unsorted", "unclassified", "uncategorized", "uncategorised"),
}

# In order of preference.
FILE_HEADINGS = (
    *("path", "filepath", "imagepath", "file", "filename", "imagefile", "imagename"),
    *("image", "img", "imageid", "id"),
)
LABEL_HEADINGS = ("label", "labels", "class", "classname", "category", "target")
SPLIT_HEADINGS = ("split", "subset", "set", "partition")
FOLD_WORDS = {"fold", "kfold", "cvfold"}

# Files that are known not to be images, by suffix. Any other is told by its content.
FILE_KINDS = _table(
    document="txt csv tsv json jsonl xml yaml yml md pdf html log ini xls xlsx doc docx mat npy "
    "npz pt pth pkl py ipynb sh xmp aae",
    archive="zip tar gz tgz bz2 xz zst 7z rar",
    container="parquet arrow h5 hdf5 tfrecord tfrec mdb rec",
    video="mp4 mov avi mkv webm mpg mpeg wmv m4v",
)
# Pictures that Pillow cannot decode, or of which it sees only a preview.
UNCONVERTED_SUFFIXES = _table(
    raw="dng cr2 cr3 nef arw orf rw2 raf pef srw raw",
    other="dcm dicom nii svs ndpi czi lif nd2 ims oib mrc dm3 dm4 fits exr jxl psd svg tga",
)
# The command that unpacks an archive, by its suffix. tar reads all the others.
UNPACKERS = _table(unzip="zip", gunzip="gz", bunzip2="bz2", unxz="xz", unzstd="zst")
UNPACKERS |= {"7z": "7z x", "rar": "unrar x"}
SYSTEM_FILES = {
    *("__MACOSX", "@eaDir", "$RECYCLE.BIN", "System Volume Information", "lost+found"),
    *("Thumbs.db", "desktop.ini", "__pycache__"),
}

_SPLIT_WORDS = SPLIT_NAMES | _table(train="trainval", val="dev", test="eval evaluation holdout")
_FILLERS = re.compile(r"^(is|in(?!valid)|for)|(data)?(set|split|data|images?|imgs?)?$")


def plain(text: str) -> str:
    """Without case, spaces or punctuation."""
    return re.sub(r"[\W_]", "", text.casefold())


def words(name: str) -> list[str]:
    """In lower case, from snake_case, camelCase or a sentence. A number is a word."""
    return [word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|\d+", name)]


def means_unlabelled(name: str) -> bool:
    """As `Unlabeled`, `no_label` and `train_unlabelled_2` do."""
    rest = (w for w in words(name) if not (w in NEUTRAL_WORDS or w in SPLIT_NAMES or w.isdigit()))
    return bool({_FILLERS.sub("", plain(name)), "".join(rest)} & UNLABELLED_NAMES)


def split_named(name: str) -> str | None:
    """The split that all of `name` stands for, as `Test`, `train_set` and `is_valid` do."""
    if means_unlabelled(name):
        return "unlabelled"
    word = _FILLERS.sub("", plain(name))
    return SPLIT_NAMES.get(word) or OTHER_SPLIT_NAMES.get(word)


class SplitWord(NamedTuple):
    split: str
    rest: list[str]  # the name's other words, without numbers


def split_within(name: str) -> SplitWord | None:
    """The one split that a word of `name` stands for, as in `seg_train`."""
    splits = {word: _SPLIT_WORDS.get(_FILLERS.sub("", word)) for word in words(name)}
    if len(named := [split for split in splits.values() if split]) != 1:
        return None
    return SplitWord(named[0], [w for w, split in splits.items() if not (split or w.isdigit())])


def split_in(name: str) -> str | None:
    """The split that `name` or one of its words stands for."""
    return split_named(name) or (found.split if (found := split_within(name)) else None)
