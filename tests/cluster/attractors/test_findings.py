import numpy as np
import pandas as pd
import pytest
from sklearn.datasets import make_blobs

import bigtx
from bigtx.cluster.base import parse_summary

pytestmark = pytest.mark.kernels


@pytest.mark.parametrize("inlier_value", [0, 5])
def test_extreme_outlier_is_plotted_on_the_frame_with_its_value(tmp_path, inlier_value):
    frame = pd.DataFrame(make_blobs(300, 4, random_state=0)[0], columns=list("abcd"))
    frame.loc[300] = frame.mean()  # the principal components follow these columns, so it projects onto the center
    frame["refund"] = [inlier_value] * 300 + [250_000]
    summary = parse_summary(bigtx.attractors(frame, tmp_path / "out"))
    *cluster_series, outlier_series = summary.findings.describe(summary, str(tmp_path / "out")).charts[1].series
    inliers = np.concatenate([series.points for series in cluster_series])
    [outlier] = np.array(outlier_series.points)
    assert outlier_series.labels == ["refund = 250,000"]
    assert ((outlier > inliers.max(axis=0)) | (outlier < inliers.min(axis=0))).any()
    assert abs(outlier).max() < 1.3 * abs(inliers).max()
