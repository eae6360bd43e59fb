"""Rewrites the recordings that allocator-compat's unit tests replay.

.nox/cuda-stub/bin/python ci/cuda_stub/save_recordings.py
"""

import oracle
import stand_in

#: Seeds whose histories are hard to read: they mix pools, streams, releases and OOMs.
CHOSEN = {
    "default": (277, ""),
    "expandable": (253, "expandable_segments:True"),
    "expandable-reused-addresses": (251, "expandable_segments:True"),
    "expandable-large-pages": (222, "large_segment_size_mb:32,expandable_segments:True"),
    "max-split": (221, "max_split_size_mb:64"),
    "divisions": (232, "roundup_power2_divisions:4"),
    "fraction": (207, "per_process_memory_fraction:0.8,expandable_segments:True"),
    "garbage-collection": (
        206,
        "per_process_memory_fraction:0.9,garbage_collection_threshold:0.7,max_split_size_mb:64",
    ),
}

if __name__ == "__main__":
    stand_in.build_library()
    for name, (seed, conf) in CHOSEN.items():
        recording = oracle.record(oracle.draw(seed, conf, length=400))
        recording.save(oracle.TESTS / "recorded" / f"{name}.json.gz")
