"""The scikit-learn models that Gurina and Eliseev compare EnAE with. A job fits a copy on each split."""

from sklearn.calibration import CalibratedClassifierCV
from sklearn.ensemble import VotingClassifier
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import MinMaxScaler
from sklearn.svm import SVC
from sklearn.tree import DecisionTreeClassifier

svm = make_pipeline(MinMaxScaler(), SVC(gamma=100, C=10))

# The paper names the three voters and none of their settings, so these are the defaults.
voters = [
    ("svm", CalibratedClassifierCV(SVC(kernel="linear"), ensemble=False)),
    ("tree", DecisionTreeClassifier(random_state=0)),
    ("neighbours", KNeighborsClassifier()),
]
voting = make_pipeline(MinMaxScaler(), VotingClassifier(voters, voting="soft"))
