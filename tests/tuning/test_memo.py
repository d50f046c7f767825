from torchconv.tuning.memo import Memo


def test_drops_its_oldest_entry_when_full():
    memo = Memo(capacity=2)
    for key in "abbc":
        memo.put(key, key.upper())
    assert [memo.get(key) for key in "abc"] == [None, "B", "C"]
