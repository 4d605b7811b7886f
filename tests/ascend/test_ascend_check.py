"""The trials that `attnlayers check --device npu` gives an owner pass on both routes."""

import offline_triton
import torch

from attnlayers.diagnostics import _selfcheck


def test_every_trial_passes_but_softcap_and_wide_heads_are_refused(ascend_tools, vendor_calls):
    with offline_triton.host_device() as device:
        for case, dtype, backward in _selfcheck.trials():
            if dtype == case.dtypes[0]:
                _, outcome = _selfcheck.run_trial(case, dtype, backward, ["naive", "block_sparse"], torch.device("cpu"))
                is_taken = case.softcap is None and case.head_dim <= 256
                assert outcome.status == ("passed" if is_taken else "refused"), (case.name, outcome)
    assert set(vendor_calls) == {"forward", "backward"}
    assert len({kernel.name for kernel in device.launches}) == 4
