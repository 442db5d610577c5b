"""How people and their tools spell splits, missing labels, columns and kinds of file."""

import re


def _table(**groups: str) -> dict[str, str]:
    return {spelling: meaning for meaning, text in groups.items() for spelling in text.split()}


SPLIT_NAMES = _table(train="train training", val="val valid validation", test="test testing")
# These also mean other things, so a folder by such a name only fills a role that is still free.
OTHER_SPLIT_NAMES = _table(
    train="tr trn trainval",
    val="va dev devel validate publictest",
    test="te tst eval evaluation holdout heldout privatetest",
)
UNLABELLED_NAMES = {"unlabelled", "unlabeled", "nolabel", "notlabelled", "notlabeled", "unsup"}
FLAGS = _table(yes="true t yes y 1 x wahr vrai", no="false f no n 0 falsch faux")

# What pandas, R, NumPy, SQL, spreadsheets and PyTorch write where there is no label. Case counts:
# "Na" is sodium.
MISSING = {
    *("", "NA", "N/A", "n/a", "#N/A", "#NA", "<NA>", "NaN", "nan", "NAN", "NULL", "null", "\\N"),
    *("-1", "-100", "-999", "-9999", "?", "-", "--"),
}
# As often a class of its own as a missing label.
DOUBTFUL = {"none", "unknown", "unk", "missing", "undefined", "unassigned"}

# In order of preference.
FILE_HEADINGS = (
    *("path", "filepath", "imagepath", "file", "filename", "imagefile", "imagename"),
    *("image", "img", "imageid", "id"),
)
LABEL_HEADINGS = ("label", "labels", "class", "classname", "category", "target")
SPLIT_HEADINGS = ("split", "subset", "set", "partition")
FOLD_HEADINGS = ("fold", "kfold", "cvfold")

# Files that are known not to be images, by suffix. Any other is told by its content.
FILE_KINDS = _table(
    document="txt csv tsv json jsonl xml yaml yml md pdf html log ini xls xlsx doc docx mat npy "
    "npz pt pth pkl py ipynb sh xmp aae",
    archive="zip tar gz tgz bz2 xz zst 7z rar",
    video="mp4 mov avi mkv webm mpg mpeg wmv m4v",
)
# Pictures that Pillow cannot decode, or of which it sees only a preview.
UNCONVERTED_SUFFIXES = _table(
    raw="dng cr2 cr3 nef arw orf rw2 raf pef srw raw",
    other="dcm dicom nii svs czi nd2 fits exr jxl psd svg",
)
SYSTEM_FILES = {
    *("__MACOSX", "@eaDir", "$RECYCLE.BIN", "System Volume Information", "lost+found"),
    *("Thumbs.db", "desktop.ini", "__pycache__"),
}

_FILLERS = re.compile(r"^(is|in(?!valid)|for)|(data)?(set|split|data|images?|imgs?)?$")


def plain(text: str) -> str:
    """Without case, spaces or punctuation."""
    return re.sub(r"[\W_]", "", text.casefold())


def means_unlabelled(name: str) -> bool:
    return _FILLERS.sub("", plain(name)) in UNLABELLED_NAMES


def split_named(name: str) -> str | None:
    """The split that all of `name` stands for, as `Test`, `train_set` and `is_valid` do."""
    if means_unlabelled(name):
        return "unlabelled"
    word = _FILLERS.sub("", plain(name))
    return SPLIT_NAMES.get(word) or OTHER_SPLIT_NAMES.get(word)


def split_within(name: str) -> tuple[str, str] | None:
    """The one split that a word of `name` stands for, and the rest of the name."""
    words = [word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|\d+", name)]
    splits = [SPLIT_NAMES.get(_FILLERS.sub("", word)) for word in words]
    if len(named := [split for split in splits if split]) != 1:
        return None
    return named[0], " ".join(word for word, split in zip(words, splits, strict=True) if not split)
