"""The trials that `attnlayers check --device npu` gives an owner pass on both routes."""

import offline_triton
import torch

from attnlayers.diagnostics import _selfcheck


def test_every_trial_passes_but_softcap_is_refused(ascend_tools, vendor_calls):
    with offline_triton.host_device() as device:
        for case, dtype, backward in _selfcheck.trials():
            if dtype == case.dtypes[0]:
                _, outcome = _selfcheck.run_trial(case, dtype, backward, ["naive", "block_sparse"], torch.device("cpu"))
                assert outcome.status == ("passed" if case.softcap is None else "refused"), (case.name, outcome)
    assert set(vendor_calls) == {"forward", "backward"}
    assert len({kernel.name for kernel in device.launches}) == 4
